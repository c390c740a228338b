from pathlib import Path

import pyarrow as pa
import pytest

import headrace as hr
from tests.released import cases

SAMPLES = Path(__file__).parents[1] / "samples"
EVENTS = pa.Table.from_pylist(
    [{"who": n % 7, "what": "abcde"[n % 5], "day": n, "spent": 1.0 + n % 3} for n in range(90)]
)


def test_a_saved_record_profile_and_parts_still_open():
    model = hr.Recommender.load(SAMPLES / "recommender_with_parts", device="cpu")
    assert (model.provenance.recipe, model.provenance.column("weight")) == ("retrieval", "spent")
    assert model.parts["table"].to_pydict() == {"a": [1]}
    assert model.parts["ids"].transform(EVENTS[:2])["what"].to_pylist() == [3, 4]
    drift = model.evaluate(EVENTS.set_column(3, "spent", pa.repeat(9.0, 90)))["drift"]
    assert (drift["spent"]["training_mean"], drift["spent"]["drifted"]) == (pytest.approx(2), True)


@pytest.mark.parametrize("name", ["dlrm", "dcn_plain", "gru", "transformer_with_all"])
def test_the_first_releases_models_get_the_trainers_metrics(name):
    model = hr.Recommender.load(cases.RECOMMENDERS / name, device="cpu")
    rows = model.workflow.transform(cases.frame())
    expected, found = hr.Trainer(model.model, device="cpu").evaluate(rows), model.evaluate(cases.events())
    assert {metric: found["test"][metric] for metric in expected} == pytest.approx(expected, abs=1e-5)
    assert (found["drift"]["item"]["drifted"], found["drift"]["price"]["drifted"]) == (False, None)
