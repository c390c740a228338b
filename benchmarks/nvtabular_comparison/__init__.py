"""Run the same graphs in NVTabular 23.08 and in Headrace, and compare all that they give.

NVTabular runs in its own Python, whose installation `benchmarks.nvtabular_peer` describes. Each graph is
fitted on the first three quarters of the rows and applied to all of them, so some values are unseen.
"""
