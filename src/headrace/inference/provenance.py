"""How a Recommender was made: the recipe and its arguments, which `run.toml` shows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tomli_w

RECIPE_KEY, UNSAVED_KEY = "recipe", "give_again"


@dataclass(frozen=True)
class RunRecord:
    """The name of a `train` command, such as "next-item", and its arguments as TOML values.

    An argument that was None or empty is absent. Columns are spelled as in the data. `unsaved` names the
    arguments that a repeat of the run must be given again: frames, Datasets, and URLs with credentials.

    >>> made = RunRecord("retrieval", {"user": "who"}).with_arguments(time="when", weight=None)
    >>> made.column("time"), made.columns("user"), made.column("weight")
    ('when', ['who'], None)
    """

    recipe: str
    arguments: Mapping[str, Any]
    unsaved: Sequence[str] = ()

    def columns(self, argument: str) -> list[str]:
        named = self.arguments.get(argument, [])
        return [named] if isinstance(named, str) else list(named)

    def column(self, argument: str) -> str | None:
        return next(iter(self.columns(argument)), None)

    def with_arguments(self, **arguments: Any) -> "RunRecord":
        merged = {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in {**self.arguments, **arguments}.items()
        }
        # An empty `null_words` is not the default: it says that no word is null.
        kept = {name: each for name, each in merged.items() if each != [] or name == "null_words"}
        return replace(self, arguments={name: each for name, each in kept.items() if each is not None})

    def to_json(self) -> dict[str, Any]:
        return {"recipe": self.recipe, "arguments": dict(self.arguments), "unsaved": list(self.unsaved)}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "RunRecord":
        return cls(saved["recipe"], dict(saved["arguments"]), tuple(saved["unsaved"]))

    def to_toml(self) -> str:
        unsaved = {UNSAVED_KEY: list(self.unsaved)} if self.unsaved else {}
        heading = f"# To repeat this run: headrace train {self.recipe} --config run.toml --out DIR\n"
        return heading + tomli_w.dumps({RECIPE_KEY: self.recipe, **unsaved, **self.arguments})
