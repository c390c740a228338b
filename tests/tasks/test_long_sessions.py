import warnings

import pyarrow as pa
import pytest

import headrace as hr
from headrace import ops


def test_a_session_beyond_the_budget_is_warned_of_with_a_fix_that_works(device):
    raw = hr.Dataset(pa.table({"item": [[1, 2, 3], [1, 2] * 200]}), device=device, memory_limit="10MB")

    def fit(outputs):
        data = hr.Workflow(outputs).fit_transform(raw)
        hr.Trainer(hr.models.NextItem(data.schema, width=8), epochs=1, device=device).fit(data)

    encoded = ["item"] >> ops.Categorify()
    with pytest.warns(UserWarning, match=r"400 events.*ops.ListSlice\(-152\)") as caught:
        fit(encoded)
    assert caught[0].filename == __file__
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "A session has")
        fit(encoded >> ops.ListSlice(-152))
