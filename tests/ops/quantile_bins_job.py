"""Fits QuantileBins on every rank, and saves the workflow."""

import sys

import headrace as hr

if __name__ == "__main__":
    rows, out = sys.argv[1:]
    hr.init()
    hr.Workflow(["x"] >> hr.ops.QuantileBins(50)).fit(hr.Dataset(rows)).save(out)
