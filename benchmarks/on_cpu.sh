#!/usr/bin/env bash
# Measure on an idle machine's CPU, from the repository's root. Name some steps to run only those.
source "$(dirname "$0")/run_steps.sh"
machine=cpu

warm_up() { unrecorded "$@" --data "$DATA" --engines headrace --runs 1; }
served() {
    benchmark serving.throughput --model "$DATA/$1" --rows "$DATA/$1.parquet" --released "${FIRST_RELEASE:?}/src" --seconds 3
}

step() {
    case $name in
        # This generates the data, and compiles the kernels, which would count in a whole process's time.
        prepare) warm_up preprocess --forms int32,hex && warm_up rolling && warm_up epoch ;;
        preprocess) benchmark preprocess --data "$DATA" --forms int32,hex ;;
        rolling) benchmark rolling --data "$DATA" ;;
        epoch) benchmark epoch --data "$DATA" --runs 7 ;;
        start-up) benchmark start_up --data "$DATA" ;;
        ranks) benchmark ranks --workloads groupby --ranks 1,4 --rounds 5 --rows 20000000 --data "$DATA" ;;
        core-each) benchmark ranks --ranks 1,2 --threads 1 --rows 8000000 --file-size 32MB --data "$DATA" ;;
        memory) benchmark memory --data "$DATA" --runs 1 ;;
        sharding) benchmark sharding ;;
        top-k) benchmark top_k ;;
        one-row) benchmark transform_row --frames arrow,pandas ;;

        # These need public data, a checkout of the first release, or a peer that `make install` leaves out.
        next-item) benchmark next_item.speed --data "$PUBLIC/amazon-beauty" --skip-usual --transformers4rec "${MERLIN_PYTHON:?}" ;;
        nvtabular) PYTHON=${MERLIN_PYTHON:?} benchmark nvtabular_peer --data "$DATA" --forms int32 --peer-runs 0 ;;
        retrieval) benchmark retrieval.speed --gowalla "$PUBLIC/gowalla" ;;
        predict) benchmark predict --data "$PUBLIC" --models "$DATA" --baseline "${FIRST_RELEASE:?}/src" ;;
        serving-criteo | serving-beauty) served "${name#serving-}" ;; # They load the models that `predict` has made.
        later-ratings) benchmark retrieval.quality --protocols later-ratings --movielens "$PUBLIC/ml-100k" ;;
        two-stage) benchmark two_stage --complete-journey "$PUBLIC/complete-journey" --movielens "$PUBLIC/ml-100k" ;;
        *) unknown_step ;;
    esac
}

[ $# -gt 0 ] || set -- prepare preprocess start-up ranks core-each sharding rolling epoch top-k one-row memory
run_steps "$@"
