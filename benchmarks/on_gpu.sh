#!/usr/bin/env bash
# Test and benchmark on a GPU machine, from the repository's root. Name some steps to run only those.
# Results go to $RESULTS, and generated data (17 GB) to $DATA.
set -euo pipefail
PYTHON=${PYTHON:-python} RESULTS=${RESULTS:-benchmarks/data/results} DATA=${DATA:-benchmarks/data}
mkdir -p "$RESULTS"

plain() { "$PYTHON" -m "benchmarks.$1" --json "$RESULTS/$1.json" "${@:2}"; }
benchmark() { plain "$1" --device cuda --runs 7 --peer-runs 3 --data "$DATA" "${@:2}"; }

[ $# -gt 0 ] || set -- tests preprocess epoch sessions rolling ranking mlperf next-item large-catalogue top-k soak memory cluster
for step in "$@"; do
    case $step in
        tests) HEADRACE_REQUIRE_GPU=1 XLA_PYTHON_CLIENT_PREALLOCATE=false OMP_NUM_THREADS=1 "$PYTHON" -m pytest -q -n auto ;;
        preprocess) benchmark preprocess --rows 32000000 --engines headrace,polars,duckdb ;;
        epoch) benchmark epoch --rows 32000000 --engines headrace ;;
        sessions) benchmark sessions --rows 100000000 ;;
        rolling) benchmark rolling --rows 100000000 ;;
        ranking) benchmark ranking --rows 32000000 ;;
        mlperf) "$PYTHON" -m benchmarks.ranking.mlperf --device cuda ;;
        next-item) for part in speed quality; do plain "next_item.$part" --device cuda; done ;;
        large-catalogue) "$PYTHON" -m benchmarks.next_item.large --device cuda ;;
        top-k) plain top_k --device cuda ;;
        soak) plain soak --data "$DATA" ;;
        memory) plain memory --device cuda --data "$DATA" ;;
        cluster) plain cluster --cases scaling,mixed --rows 16000000 --data "$DATA" ;;
        *) echo "Unknown step $step. The steps are named in $0." >&2; exit 2 ;;
    esac
done
