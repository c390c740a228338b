import gc

import pytest

from headrace.io.parquet import ParquetSource


@pytest.fixture
def reads(monkeypatch):
    """The spans of every read from Parquet."""
    found, read = [], ParquetSource.read

    def recording(source, spans, names, device):
        found.append(list(spans))
        return read(source, spans, names, device)

    monkeypatch.setattr(ParquetSource, "read", recording)
    return found


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()
