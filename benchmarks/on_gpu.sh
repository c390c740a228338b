#!/usr/bin/env bash
# Test and benchmark on a GPU machine, from the repository's root. Name some steps to run only those.
# Results go to $RESULTS, and generated data (15 GB) to $DATA.
set -euo pipefail
PYTHON=${PYTHON:-python} RESULTS=${RESULTS:-benchmarks/data/results} DATA=${DATA:-benchmarks/data}
mkdir -p "$RESULTS"

benchmark() {
    "$PYTHON" -m "benchmarks.$1" --device cuda --runs 7 --peer-runs 3 --data "$DATA" --json "$RESULTS/$1.json" "${@:2}"
}

[ $# -gt 0 ] || set -- tests preprocess epoch sessions
for step in "$@"; do
    case $step in
        tests) HEADRACE_REQUIRE_GPU=1 XLA_PYTHON_CLIENT_PREALLOCATE=false OMP_NUM_THREADS=1 "$PYTHON" -m pytest -q -n auto ;;
        preprocess) benchmark preprocess --rows 32000000 --engines headrace,polars,duckdb ;;
        epoch) benchmark epoch --rows 32000000 --engines headrace ;;
        sessions) benchmark sessions --rows 100000000 ;;
        *) echo "Unknown step $step. Use tests, preprocess, epoch or sessions." >&2; exit 2 ;;
    esac
done
