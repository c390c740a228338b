"""Generate the site's API reference from the docstrings of the names that programs may rely on."""

import json
import re
from pathlib import Path

from griffe import Extension
from mkdocs.structure.files import File

PUBLIC_NAMES = Path(__file__).parents[2] / "tests" / "samples" / "public_api.txt"
PAGES = {
    "api.md": ("headrace", "These are the names of the package itself, which the manual imports as `hr`."),
    "api-ops.md": ("headrace.ops", "[Ops](ops.md) explains how these form a graph of features."),
    "api-models.md": ("headrace.models", "[The Trainer](training.md) fits these PyTorch modules."),
    "api-compat.md": ("headrace.compat", "[Moving from Merlin](migration.md) explains when to use these."),
}


def on_files(files, config):
    paths = {f"headrace.{line.split()[0]}" for line in PUBLIC_NAMES.read_text().splitlines()}
    paths -= {"headrace.headrace", "headrace.__version__", *(module for module, _ in PAGES.values())}
    texts = {module: f"# {module}\n\n{introduction}\n" for module, introduction in PAGES.values()}
    for path in sorted(paths, key=str.lower):
        if path.rpartition(".")[0] not in paths:
            members = sorted(each.rpartition(".")[2] for each in paths if each.rpartition(".")[0] == path)
            module = max((module for module in texts if path.startswith(f"{module}.")), key=len)
            options = {"members": members, "show_root_full_path": path.rpartition(".")[0] != module}
            texts[module] += f"\n::: {path}\n    options: {json.dumps(options)}\n"
    for page, (module, _) in PAGES.items():
        files.append(File.generated(config, page, content=texts[module]))


class FencedExamples(Extension):
    """Shows a doctest as code. Markdown would take its prompts for quotations."""

    def on_instance(self, *, obj, **kwargs):
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^>>> .*(\n.+)*", "```pycon\n\\g<0>\n```", obj.docstring.value)
