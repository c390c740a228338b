"""Amazon Beauty as S3-Rec prepared it: a line of Beauty.txt is `user item item ...`, oldest first."""

import argparse
import json
import os
from pathlib import Path

import pyarrow as pa

from benchmarks.results import add_json_flag


def parser(description: str) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    default = Path(os.environ.get("HEADRACE_TEST_DATA", "shared/data"), "amazon-beauty")
    made.add_argument(
        "--data", type=Path, default=default, help="the data set's folder (default: %(default)s)"
    )
    made.add_argument("--users", type=int, help="use only the first users, for a quick try")
    made.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    add_json_flag(made)
    return made


def histories(folder: Path, users: int | None) -> dict[int, list[int]]:
    lines = [map(int, line.split()) for line in (folder / "Beauty.txt").read_text().splitlines()[:users]]
    return {user: items for user, *items in lines}


def events(folder: Path, users: int | None) -> pa.Table:
    by_user = histories(folder, users)
    rows = [(user, item, time) for user, items in by_user.items() for time, item in enumerate(items)]
    return pa.table(dict(zip(("user", "item", "time"), zip(*rows, strict=True), strict=True)))


def attributes(folder: Path) -> pa.Table:
    by_item = json.loads((folder / "Beauty_item2attributes.json").read_text())
    return pa.table({"item": [int(item) for item in by_item], "attributes": list(by_item.values())})
