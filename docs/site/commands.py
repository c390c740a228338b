"""Put each command's help into the site's page on the command line, under that command's heading."""

import re
from html import escape

from typer.main import get_command

from headrace.cli.app import app


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri != "cli.md":
        return markdown
    text_flags = {}
    for name, command in _commands(get_command(app)):
        records = {each: each.get_help_record(command.context_class(command)) for each in command.params}
        records = {each: (flag.removesuffix(" <str>"), text) for each, (flag, text) in records.items()}
        for_text = dict(records.pop(each) for each in command.params if each.rich_help_panel)
        text_flags |= for_text
        parts = [_prose(command.help)]
        if name != "train ctr":
            needed = " ".join(spelling for each, (spelling, _) in records.items() if each.required)
            parts += [f"```\nheadrace {name} {needed}\n```", _table(records.values())]
            parts += ["It also takes the [flags for text files](#flags-for-text-files)."] if for_text else []
        markdown = _under(f"## `{name}`", "\n\n".join(parts), markdown)
    return _under("## Flags for text files", _table(text_flags.items()), markdown)


def _commands(group, path=""):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from _commands(command, f"{path}{name} ")
        else:
            yield path + name, command


def _under(heading, text, markdown):
    """A command that the page has no notes on gets a heading at its end."""
    before, _, after = f"{markdown}\n".partition(f"\n{heading}\n")
    return f"{before}\n{heading}\n\n{text}\n{after}"


def _table(records):
    rows = (f"| `{spelling}` | {_prose(meaning)} |" for spelling, meaning in records)
    return "\n".join(["| Argument | Meaning |", "|---|---|", *rows])


def _prose(text):
    return re.sub(r"(?<![\w`])--[a-z-]+", r"`\g<0>`", escape(text, quote=False)).replace("|", r"\|")
