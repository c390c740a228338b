import re
from pathlib import Path

MANUAL = Path(__file__).parents[2] / "docs" / "loader.md"


def test_the_manuals_examples_run_and_their_assertions_hold(tmp_path, monkeypatch):
    examples = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    assert len(examples) == 3
    monkeypatch.chdir(tmp_path)
    exec("".join(examples), {})
