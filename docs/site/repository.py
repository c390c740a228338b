"""Fit the repository's pages to the site, and add the files outside docs/ that they link to."""

import re
from pathlib import Path

from markdown.extensions.toc import slugify
from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]


def on_files(files, config):
    contributing = (ROOT / "CONTRIBUTING.md").read_text().replace("](docs/", "](")
    scripts = "".join(
        f"\n## {file.relative_to(ROOT / 'examples')}\n\n```python\n{file.read_text()}```\n"
        for file in sorted((ROOT / "examples").rglob("*.py"))
    )
    examples = f"# Example scripts\n\nThese are the files in the repository's folder `examples/`.\n{scripts}"
    files.append(File.generated(config, "contributing.md", content=contributing))
    files.append(File.generated(config, "examples.md", content=examples))


def on_page_content(html, **_):
    """GitHub needs a backslash before a bar in a table, even in code, where MkDocs would show it."""
    return re.sub(r"<td>.*</td>", lambda cell: cell[0].replace("\\|", "|"), html)


def on_page_markdown(markdown, **_):
    markdown = markdown.replace("](../CONTRIBUTING.md", "](contributing.md")
    markdown = re.sub(
        r"\]\(\.\./examples/(\S+\.py)\)", lambda link: f"](examples.md#{slugify(link[1], '-')})", markdown
    )
    return re.sub(r"\]\(\.\./examples[^)]*\)", "](examples.md)", markdown)
