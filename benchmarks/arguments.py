"""Command-line arguments that the benchmarks share."""

import argparse
from collections.abc import Collection
from pathlib import Path

from benchmarks.results import add_json_flag


def data_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=positive, default=5_000_000, help="default: %(default)s")
    parser.add_argument(
        "--data",
        type=Path,
        default=Path(__file__).parent / "data",
        help="where the generated data is kept and outputs are written (default: benchmarks/data)",
    )
    return parser


def timing_parser(description: str) -> argparse.ArgumentParser:
    parser = data_parser(description)
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    parser.add_argument("--runs", type=positive, default=3, help="warm runs after the first (default: 3)")
    parser.add_argument("--peer-runs", type=int, help="the same for the peers, from 0 (default: --runs)")
    add_json_flag(parser)
    return parser


def warm_runs(arguments: argparse.Namespace, *, is_peer: bool) -> int:
    return arguments.peer_runs if is_peer and arguments.peer_runs is not None else arguments.runs


def add_names(parser: argparse.ArgumentParser, flag: str, known: Collection[str]) -> None:
    """Add a flag that takes some of `known`, separated by commas, and defaults to all of them."""

    def names(text: str) -> list[str]:
        for name in text.split(","):
            if name not in known:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(known)}")
        return list(dict.fromkeys(text.split(",")))

    parser.add_argument(flag, type=names, default=list(known), help=f"default: {','.join(known)}")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)
