#!/usr/bin/env bash
# Measure on a GPU machine, from the repository's root. Name some steps to run only those. By default they
# run in order of importance, so a run that is cut short keeps the most. The generated data takes about 20 GB.
source "$(dirname "$0")/run_steps.sh"
machine=gpu

# A peer compiles nothing and takes many seconds, so it runs once.
rows() { echo "--device cuda --runs 5 --peer-runs 0 --data $DATA --rows $1"; }
at_once() {
    local name job jobs=() status=0
    for name in "$@"; do step & jobs+=($!); done
    for job in "${jobs[@]}"; do wait "$job" || status=1; done
    return $status
}

# shellcheck disable=SC2046
step() {
    case $name in
        tests) HEADRACE_REQUIRE_GPU=1 XLA_PYTHON_CLIENT_PREALLOCATE=false OMP_NUM_THREADS=1 "$PYTHON" -m pytest -q -n auto --dist loadfile ;;
        # This generates the data, and compiles the kernels, which would count in a whole process's time.
        prepare) at_once prepare-preprocess prepare-sessions prepare-rolling prepare-ranking ;;
        prepare-preprocess) unrecorded preprocess $(rows 32000000) --engines headrace --runs 1 ;;
        prepare-ranking) unrecorded ranking $(rows 1000000) --engines headrace --runs 1 ;;
        prepare-sessions | prepare-rolling) unrecorded "${name#prepare-}" $(rows 100000000) --engines headrace --runs 1 ;;

        preprocess) benchmark preprocess $(rows 32000000) --engines headrace,polars,duckdb ;;
        sessions) benchmark sessions $(rows 100000000) ;;
        rolling) benchmark rolling $(rows 100000000) --engines headrace,polars ;;
        epoch) benchmark epoch $(rows 32000000) --engines headrace ;;
        ranking) benchmark ranking $(rows 32000000) --runs 3 --peer-runs 1 ;;
        mlperf) benchmark ranking.mlperf --device cuda ;;
        next-item) benchmark next_item.speed --device cuda --data "$PUBLIC/amazon-beauty" --skip-usual ;;
        large-catalogue) benchmark next_item.large --device cuda --sessions 400000 ;;
        top-k) benchmark top_k --device cuda ;;
        predict) benchmark predict --device cuda --models "$DATA" --cases catalogue --items 1000000 --width 256 ;;
        serving) benchmark serving.throughput --device cuda --servers headrace --workers 3 --connections 64 128 --seconds 2 ;;
        soak) benchmark soak --data "$DATA" ;;
        memory) benchmark memory --device cuda --data "$DATA" --runs 1 --jobs 6 ;;
        start-up) benchmark start_up --device cuda --rows 32000000 --data "$DATA" ;;
        ranks) benchmark ranks --workloads preprocess,sessions --rows 64000000 --runs 1 --file-size 32MB --data "$DATA" ;;
        distributed-step) benchmark distributed_step --device cuda ;;
        cluster) benchmark cluster --cases scaling --in-turn --rows 64000000 --data "$DATA" ;;
        mixed-cluster) benchmark cluster --cases mixed --rows 16000000 --data "$DATA" ;;

        # These measure quality, so they can share the GPU.
        quality) at_once beauty diginetica gowalla ranking-quality ;;
        beauty) benchmark next_item.quality --device cuda --data "$PUBLIC/amazon-beauty" ;;
        diginetica) benchmark next_item.quality --device cuda --dataset diginetica --data "$PUBLIC/diginetica-sessions" ;;
        gowalla) benchmark retrieval.quality --device cuda --protocols gowalla --gowalla "$PUBLIC/gowalla" ;;
        ranking-quality) benchmark ranking.quality "$PUBLIC" --engines headrace --problems census-income,census-both,criteo,gowalla-ids ;;

        # These need ml-100k/ and complete-journey/ in PUBLIC, and run only if they are named.
        more-quality) at_once cold-items history time-features journey-ids ;;
        cold-items) benchmark retrieval.quality --device cuda --protocols cold-items --movielens "$PUBLIC/ml-100k" ;;
        history) benchmark ranking.history "$PUBLIC" --device cuda ;;
        time-features) benchmark ranking.time_features "$PUBLIC" --device cuda ;;
        journey-ids) benchmark ranking.quality "$PUBLIC" --engines headrace --problems journey-ids ;;
        updates) benchmark updates "$PUBLIC/complete-journey" --device cuda ;;
        *) unknown_step ;;
    esac
}

[ $# -gt 0 ] || set -- prepare preprocess start-up sessions rolling ranking epoch top-k mlperf large-catalogue next-item predict \
    quality serving soak memory ranks distributed-step cluster mixed-cluster
run_steps "$@"
