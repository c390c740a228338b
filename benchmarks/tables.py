"""The manual's tables and figures. Each public function makes the Markdown of one from a kept result."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean, median, quantiles

from benchmarks.report import HEADRACE, display_name
from benchmarks.results import KeptResult


def hardware(result: KeptResult) -> str:
    """For a sentence or a cell."""
    return f"one {result.gpu}" if result.gpu else _cores(result)


def engines(result: KeptResult) -> str:
    """A row for each engine on each case, from a `Report`."""
    rows = []
    for case, timed_by_engine in result.measurements().items():
        for engine, timed in timed_by_engine.items():
            ours = timed_by_engine.get(HEADRACE, timed)
            warm, process = _seconds(timed.seconds), _seconds(timed.process_seconds)
            warm += "" if len(timed.warm_seconds) > 1 else "\\*"
            if timed is not ours:
                warm += f" ({_figure(timed.seconds / ours.seconds)}x)"
                process += f" ({_figure(timed.process_seconds / ours.process_seconds)}x)" if process else ""
            peaks = (_gigabytes(each) for each in (timed.peak_host_bytes, timed.peak_gpu_bytes))
            label = (
                f"{case}: {display_name(engine)}" if len(result.measurements()) > 1 else display_name(engine)
            )
            rows.append([label, warm, _seconds(timed.first_seconds), process, *peaks])
    header = [
        f"{_count(result.arguments['rows'])} rows",
        "Warm",
        "First",
        "Whole process",
        "Peak host",
        "Peak GPU",
    ]
    return _table(result, header, rows)


def chart(result: KeptResult) -> str:
    return f"\n\n![Warm and whole-process times by engine]({result.name}.svg)\n\n"


def headline(result: KeptResult) -> str:
    """The end of a row of the README: Headrace and its fastest peer on the first case."""
    peers = next(iter(result.measurements().values()))
    ours = peers.pop(HEADRACE)
    fastest = min(peers, key=lambda engine: peers[engine].seconds)
    process = f"Unmeasured; the first run alone takes {_seconds(ours.first_seconds)}"
    if ours.process_seconds:
        first = min(peers, key=lambda engine: peers[engine].process_seconds)
        theirs = f"{display_name(first)}, {_seconds(peers[first].process_seconds)}"
        process = f"Headrace, {_seconds(ours.process_seconds)}; {theirs}"
    place = f"{f'{result.gpu} and ' if result.gpu else ''}{result.machine['cores']} cores"
    peer = f"{display_name(fastest)}, {_seconds(peers[fastest].seconds)}"
    return " | ".join(
        [f"{_count(result.arguments['rows'])} rows", place, _seconds(ours.seconds), peer, process]
    )


def rows_per_second(result: KeptResult) -> str:
    rows = [
        [display_name(each["engine"]), _count(median(each["rows_per_second"]))] for each in result.results
    ]
    return _table(result, ["Engine", "Rows a second"], rows)


def epochs(result: KeptResult) -> str:
    ours, rows = median(result.results[0]["seconds"][1:]), []
    for each in result.results:
        first, warm = each["seconds"][0], median(each["seconds"][1:])
        rows.append(
            [
                each["engine"],
                _seconds(warm),
                f"{warm / ours:.1f}x",
                _seconds(first),
                f"{each['losses'][-1]:.2f}",
            ]
        )
    header = [f"Width {result.arguments['width']}", "Epoch", "Against Headrace's", "First epoch", "Last loss"]
    return _table(result, header, rows)


def large_catalogue(result: KeptResult) -> str:
    (run,) = result.results
    row = [_count(result.arguments["items"]), _count(run["events_per_second"])]
    header = ["Items", "Events a second", "NDCG@10 after one epoch", "NDCG@10 of popularity"]
    return _table(result, header, [[*row, f"{run['ndcg']:.3f}", f"{run['ndcg_of_popularity']:.3f}"]])


def top_k(result: KeptResult) -> str:
    given, rows = result.arguments, []
    for each in result.results:
        many, one = (median(each[key]["warm_seconds"]) for key in ("all", "one"))
        rows.append(
            [display_name(each["engine"]), _count(given["queries"] / many), _milliseconds(1000 * one)]
        )
    header = [
        f"{_count(given['items'])} items of width {given['width']}",
        "Queries a second",
        "One query alone",
    ]
    return _table(result, header, rows)


def time_to_recall(result: KeptResult) -> str:
    """For the best recall of each size of ALS, the quickest way of each engine to reach it."""

    def quickest(engine: str, recall: float) -> str:
        points = (point for each in result.results if each["engine"] == engine for point in each["points"])
        best = min(
            (each for each in points if each["recall"] >= recall),
            key=lambda each: each["seconds"],
            default=None,
        )
        return f"{_seconds(best['seconds'])}, with {best['settings']}" if best else "Not reached"

    recalls = [
        max(point["recall"] for point in each["points"]) for each in result.results if each["engine"] == "als"
    ]
    rows = [[f"{recall:.3f}", quickest("als", recall), quickest(HEADRACE, recall)] for recall in recalls]
    return _table(result, ["Recall@20", "ALS", "Headrace's two-tower model"], rows)


def soak(result: KeptResult) -> str:
    (run,) = result.results
    peaks = {"host": run["tenths"][0]["host"], "GPU": run["tenths"][0]["reserved"]}
    rows = [
        [f"On the {name}", _gigabytes(peak), f"{run['growth'][name]:.2%}"]
        for name, peak in peaks.items()
        if peak
    ]
    speed = f"{_count(run['rows'])} rows, at {_count(run['rows'] / run['seconds'])} a second"
    return _table(result, [speed, "Peak in the first tenth", "Most growth after it"], rows)


def memory(result: KeptResult) -> str:
    names = {
        "features": "`Categorify` and `Normalize`",
        "groupby": "`Groupby` into lists",
        "large_key": "`Groupby`, one key with half of the rows",
        "lag": "`DifferenceLag`",
        "rolling": "`Rolling` and `History`",
        "shuffle": "A global shuffle",
        "vocabulary": "A vocabulary larger than the budget",
    }
    budget, rows = result.arguments["budget"], []
    for run in result.results:
        peaks = (f"{run[key] / budget:.2f}" if run[key] else "" for key in ("host_bytes", "gpu_bytes"))
        ratio = f"{run['seconds'] / run['tenth_seconds']:.1f}x"
        growth = f"{run['host_bytes'] / max(1, run['tenth_host_bytes']):.2f}x"
        rows.append([names[run["case"]], _seconds(run["seconds"]), ratio, growth, *peaks])
    header = ["Case", "Time", "Against a tenth", "Host memory against a tenth", "Host peak", "GPU peak"]
    return _table(result, header, rows)


def one_row(result: KeptResult) -> str:
    rows = [
        [f"{values:,}", keys, *(_milliseconds(median(each["milliseconds"])) for each in runs)]
        for (values, keys), runs in _grouped(result.results, "values", "keys")
    ]
    return _table(result, ["Values in each vocabulary", "Keys", *result.arguments["frames"]], rows)


def latency(result: KeptResult) -> str:
    given = result.arguments
    cases = {"criteo": "Criteo rows, DLRM", "beauty": "Beauty sessions, 12,101 items"}
    cases["catalogue"] = f"Sessions, {_count(given['items'])} items of width {given['width']}"
    ways = {"arrow": "Arrow", "python": "Dicts in, lists out", "pandas": "pandas", "index": "`with_index()`"}
    ways |= {"plain": "PyTorch's product and top 10 alone", "baseline": "First release, Arrow"}

    def cell(run: dict) -> str:
        times = [1000 * each for each in run["seconds"]]
        slow = quantiles(times, n=100, method="inclusive")[-1] if len(times) > 1 else times[0]
        return f"{_figure(median(times))}, {_figure(slow)}" + (f" ({run['note']})" if run["note"] else "")

    rows = []
    for (case, size), runs in _grouped(result.results, "case", "size"):
        cells = {run["way"]: cell(run) for run in runs}
        rows.append([cases[case], str(size), *(cells.get(way, "") for way in ways)])
    return _table(result, ["Request", "Size", *ways.values()], rows)


def throughput(result: KeptResult) -> str:
    rows = []
    for each in result.results:
        run = sorted(each["runs"], key=lambda run: run["per_second"])[len(each["runs"]) // 2]
        figures = [f"{run['per_second']:,.0f}", _milliseconds(run["p50_ms"]), _milliseconds(run["p99_ms"])]
        rows.append([display_name(each["server"]), str(each["connections"]), *figures])
    return _table(result, ["Server", "Connections", "Requests a second", "p50", "p99"], rows)


def updates(result: KeptResult) -> str:
    ways = {"update": "Updated", "retrain": "Trained again", "leave": "Left as it is"}

    def row(label: str, weeks: list[dict]) -> list[str]:
        def mean(way: str, figure: str) -> float:
            return fmean(week[way][figure] for week in weeks)

        quality = [f"{mean(way, 'NDCG@10'):.4f}, {mean(way, 'Recall@20'):.4f}" for way in ways]
        return [label, *quality, *(_seconds(mean(way, "seconds")) for way in ("update", "retrain"))]

    rows = [*(row(week["week"], [week]) for week in result.results), row("Mean", result.results)]
    return _table(
        result,
        ["NDCG@10 and Recall@20 in the week from", *ways.values(), "Time to update", "To train again"],
        rows,
    )


def history_pooling(result: KeptResult) -> str:
    names = {
        "beauty": "Amazon Beauty, each user's last review",
        "movielens": "MovieLens-100k, the last tenth of the ratings",
        "complete-journey": "Complete Journey, the last tenth of 200 households' purchases",
    }

    def cell(runs: list[dict]) -> str:
        aucs = [run["auc"] for run in runs]
        return f"{fmean(aucs):.3f} ({min(aucs):.3f} to {max(aucs):.3f})"

    rows = [
        [names[problem], *(cell(own) for _, own in _grouped(runs, "history"))]
        for (problem,), runs in _grouped(result.results, "problem")
    ]
    title = f"{result.arguments['model']}'s test AUC over {len(result.arguments['seeds'])} seeds"
    return _table(result, [title, "Attention", "Mean"], rows)


def time_features(result: KeptResult) -> str:
    names = {
        "movielens-liked": "MovieLens-100k, whether a rating is 4 or more",
        "movielens-rated": "MovieLens-100k, 2 negatives",
        "complete-journey": "Complete Journey, 200 households, 2 negatives",
    }
    rows = [
        [
            names[problem],
            *(f"{auc:.3f}" for auc in (without["auc"], with_them["auc"], with_them["auc_from_the_cut"])),
        ]
        for (problem,), (with_them, without) in _grouped(result.results, "problem")
    ]
    header = ["Log", "Without these features", "With them", "With them, but no events after the cut"]
    return _table(result, header, rows)


def mean(result: KeptResult, figure: str, **equal: str) -> str:
    """One figure, such as `test.hr@10`, over the runs whose fields have these values. A time is a median."""
    runs = [run for run in result.results if all(run[name] == value for name, value in equal.items())]
    for key in figure.split("."):
        runs = [run[key] for run in runs]
    return _seconds(median(runs)) if figure.endswith("seconds") else f"{fmean(runs):.4f}"


def workers(result: KeptResult) -> str:
    """Each workload on each number of Dask workers, from `benchmarks.cluster`."""
    rows = []
    for (workload,), runs in _grouped(result.results, "workload"):
        seconds = {run["workers"]: (run["fit_seconds"], run["write_seconds"]) for run in runs}
        for count, both in sorted(seconds.items()):
            speed_up = f"{_figure(sum(seconds[min(seconds)]) / sum(both))}x"
            rows.append([workload.capitalize(), str(count), *map(_seconds, (*both, sum(both))), speed_up])
    header = [f"{_count(result.arguments['rows'])} rows", "Workers", "Fit", "Write", "Both", "Speed-up"]
    return _table(result, header, rows)


def ranks(result: KeptResult) -> str:
    """Each workload on each number of torchrun's ranks, against the fewest."""
    rows = []
    for (workload,), runs in _grouped(result.results, "workload"):
        times = {run["ranks"]: (median(run["seconds"]), median(run["cpu_seconds"])) for run in runs}
        first_clock, first_cpu = times[min(times)]
        for count, (clock, cpu) in sorted(times.items()):
            speed = [_seconds(clock), f"{_figure(first_clock / clock)}x"]
            work = f"{_seconds(cpu)} ({_figure(cpu / first_cpu)}x)"
            rows.append([workload.capitalize(), str(count), *speed, work])
    header = [f"{_count(result.arguments['rows'])} rows", "Ranks", "Time", "Speed-up", "All ranks' CPU time"]
    return _table(result, header, rows)


def sharding(result: KeptResult) -> str:
    names = {
        "ranking": "DLRM with 26 columns",
        "next-item": "NextItem of width 64, with 2,048 samples",
        "two-tower": "TwoTower, likewise",
        "replicated-ranking": "The same DLRM, not sharded",
    }
    counts, rows = ("2 ranks", "4 ranks"), []
    for run in result.results:
        sizes = (f"{max(run[count]) / 1e6:.2f} MB" for count in counts)
        rows.append([names[run["case"]], *sizes, f"{run['ratio']:.2f}"])
    return _table(result, ["Model", *counts, "Ratio"], rows)


def distributed_step(result: KeptResult) -> str:
    rows = [
        [
            f"{run['model']}, batches of {run['batch_size']:,}",
            *(_milliseconds(1000 * median(each)) for each in run["seconds_per_step"].values()),
            f"{run['ratio']:.2f}",
        ]
        for run in result.results
    ]
    return _table(result, ["A step", "In one process", "As a rank", "Ratio"], rows)


def start_up(result: KeptResult) -> str:
    names = {"first time": "The first time after installing", "new process": "A later process"}
    figures = {"seconds": "After PyTorch", "import_seconds": "Of which imports"}
    figures["process_seconds"] = "Whole process"
    rows = [
        [names[each["case"]], *(_seconds(median(run[name] for run in each["runs"])) for name in figures)]
        for each in result.results
    ]
    return _table(result, [f"{_count(result.arguments['rows'])} rows", *figures.values()], rows)


def _table(result: KeptResult, header: list[str], rows: list[list[str]]) -> str:
    """Empty columns are left out, and a line below says where the figures come from."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    head, *body = (f"| {' | '.join(cells)} |" for cells in zip(*columns, strict=True))
    step, _, device = result.name.rpartition("-")
    versions = result.machine["versions"]
    used = dict.fromkeys(
        ["torch", "pyarrow", *(each.get("engine") or each.get("server") for each in result.results)]
    )
    software = ", ".join(f"{name} {versions[name]}" for name in used if name in versions)
    machine = f"{hardware(result)} and {_cores(result)}" if result.gpu else _cores(result)
    source = f"`benchmarks/on_{device}.sh {step}` measured this on {machine}, "
    source += f"at commit {result.commit}, with {software}."
    return "\n".join(["", "", head, "|---" * len(columns) + "|", *body, "", source, "", ""])


def _cores(result: KeptResult) -> str:
    return f"{result.machine['cores']} cores of {result.machine['cpu']}"


def _grouped(runs: list[dict], *keys: str) -> Iterable[tuple[tuple, list[dict]]]:
    groups = defaultdict(list)
    for run in runs:
        groups[tuple(run[key] for key in keys)].append(run)
    return groups.items()


def _figure(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.1f}" if number >= 10 else f"{number:.2f}"


def _seconds(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{_figure(seconds)} s" if seconds >= 0.1 else _milliseconds(1000 * seconds)


def _milliseconds(milliseconds: float) -> str:
    return f"{_figure(milliseconds)} ms"


def _gigabytes(size: int | None) -> str:
    return f"{size / 1e9:.1f} GB" if size else ""


def _count(number: float) -> str:
    return f"{float(f'{number / 1e6:.3g}'):,g}M" if number >= 1e6 else f"{number:,.0f}"
