import pytest


@pytest.fixture(autouse=True)
def spill_root(tmp_path_factory, monkeypatch):
    """An empty TMPDIR of the test's own."""
    root = tmp_path_factory.mktemp("spill")
    monkeypatch.setenv("TMPDIR", str(root))
    return root
