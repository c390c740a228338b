# What on_gpu.sh and on_cpu.sh share. Each defines the function `step`, and then calls `run_steps`.
#
# RESULTS   where each step writes STEP-gpu.json or STEP-cpu.json
# DATA      where generated data is kept
# PUBLIC    a folder with the public data sets, by default $HEADRACE_TEST_DATA
# ARGS      further flags for each benchmark, such as "--rows 100000" for a trial
#
# Without git's history, set HEADRACE_COMMIT too: a result that names no commit is not published.
set -uo pipefail
PYTHON=${PYTHON:-python} RESULTS=${RESULTS:-benchmarks/results} DATA=${DATA:-benchmarks/data}
PUBLIC=${PUBLIC:-${HEADRACE_TEST_DATA:-shared/data}}
# pip compiles a package's bytecode. Where an image has none, each process would compile PyTorch again.
unset PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX=$DATA/bytecode

# shellcheck disable=SC2086
unrecorded() { "$PYTHON" -m "benchmarks.$1" "${@:2}" ${ARGS:-}; }
benchmark() { unrecorded "$@" --json "$RESULTS/$name-$machine.json"; }
unknown_step() { echo "There is no step $name. The steps are named in $0." >&2; return 2; }

# A step that fails, or misses its limit, does not stop the others.
run_steps() {
    local name began failed=()
    for name in "$@"; do
        began=$SECONDS
        (step) || failed+=("$name")
        echo "== $name took $((SECONDS - began)) s"
    done
    [ ${#failed[@]} = 0 ] || { echo "These steps failed: ${failed[*]}" >&2; return 1; }
}
