"""Put the results that are kept in benchmarks/results/ into the README and the manual.

A page marks a place as `<!-- RESULT: FUNCTION ARGUMENTS -->text<!-- end -->`. The text is replaced by what
that function of `benchmarks.tables` makes of RESULT.json. While there is no such file, the text stands.
"""

import argparse
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from benchmarks import chart, tables
from benchmarks.results import ROOT, KeptResult

PLACE = re.compile(r"(<!-- ([\w-]+): (\w+)(.*?) -->).*?(<!-- end -->)", re.DOTALL)


def pages(root: Path) -> list[Path]:
    return [root / "README.md", *sorted((root / "docs").glob("*.md"))]


def outdated(root: Path) -> Iterator[tuple[Path, str]]:
    """Each page or chart that is out of step with the results, and what it should hold."""
    results = {file.stem: KeptResult.read(file) for file in (root / "benchmarks" / "results").glob("*.json")}

    def filled(place: re.Match) -> str:
        start, name, function, arguments, end = place.groups()
        if name not in results:
            return place[0]
        words = shlex.split(arguments)
        named = dict(word.split("=") for word in words if "=" in word)
        text = getattr(tables, function)(results[name], *(word for word in words if "=" not in word), **named)
        return start + text + end

    for page in pages(root):
        text = page.read_text()
        if (wanted := PLACE.sub(filled, text)) != text:
            yield page, wanted
        for _, name, function, *_ in PLACE.findall(text):
            file = page.with_name(f"{name}.svg")
            if function == "chart" and name in results and not chart.shows(file, results[name]):
                yield file, chart.svg(results[name])


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter).parse_args()
    for file, text in outdated(ROOT):
        file.write_text(text)
        print(f"Wrote {file.relative_to(ROOT)}.")


if __name__ == "__main__":
    main()
