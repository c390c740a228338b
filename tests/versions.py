"""Prints the pip constraints of `make test-lowest` and `make test-newest`."""

import argparse
import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent


def floors(project):
    """The lowest declared version of each dependency, by name."""
    requirements = [*project["dependencies"]]
    for extra in project["optional-dependencies"].values():
        requirements += extra
    found = {}
    for requirement in requirements:
        if floor := re.match(r"([\w.-]+)[^;]*?>=([\w.]+)", requirement):
            name, version = floor.groups()
            if found.setdefault(name, version) != version:
                raise SystemExit(f"pyproject.toml gives {name} two floors. Give it one.")
    return found


def constraints(which, keep_torch):
    pins = dict(re.findall(r"(?m)^([\w.-]+)==(\S+)", (ROOT / "constraints.txt").read_text()))
    torch = pins.pop("torch")
    if which == "lowest":
        pins = floors(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"])
    if keep_torch:
        pins["torch"] = torch
    return [f"{name}=={version}" for name, version in pins.items()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", choices=["lowest", "newest"])
    parser.add_argument("--keep-torch", action="store_true", help="keep the torch of constraints.txt")
    print(*constraints(**vars(parser.parse_args())), sep="\n")
