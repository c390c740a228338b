import copy
import pickle
import tomllib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace import ops
from headrace.recipes.config import provenance_of

SALES = pa.table({"Who": [1, 2, 2], "what": ["pen", "pen", "ink"]})


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pq.write_table(SALES, "sales.parquet")
    made = hr.train_retrieval("sales.parquet", user="who", item="what", model="popularity", device="cpu")
    made.parts = {
        "note": {"days": [1, 2]},
        "counts": SALES,
        "ids": hr.Workflow(["what"] >> ops.Categorify()).fit(SALES),
    }
    made.save("run")
    return tmp_path / "run"


def test_a_recommender_remembers_how_it_was_made(saved):
    loaded = hr.Recommender.load(saved)
    loaded.save(saved, overwrite=True)
    copies = [copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded)), loaded.with_items({"what": ["nib"]})]
    for each in (hr.Recommender.load(saved), *copies):
        assert (each.provenance.recipe, each.provenance.column("user")) == ("retrieval", "Who")
        assert (each.parts["note"], each.parts["counts"]) == ({"days": [1, 2]}, SALES)
        assert each.parts["ids"].output_schema.names == ["what"]
    run = tomllib.loads((saved / "run.toml").read_text())
    assert run == {"recipe": "retrieval", **loaded.provenance.arguments}
    assert run["data"] == str(saved.parent / "sales.parquet")


def test_run_toml_may_be_edited_but_a_part_may_not(saved):
    (saved / "run.toml").write_text('user = "other"')
    assert hr.Recommender.load(saved).provenance.column("user") == "Who"
    (saved / "parts/note.json").write_text('{"days": [1]}')
    with pytest.raises(hr.HeadraceError, match=r"note\.json is missing or damaged"):
        hr.Recommender.load(saved)


def test_neither_credentials_nor_frames_are_recorded():
    arguments = {"data": "https://me:secret@host/a.csv?token=secret", "items": SALES, "test": "s3://logs/*"}
    text = provenance_of("retrieval", arguments | {"scheduler": "tls://me:secret@host"}).to_toml()
    assert "secret" not in text
    assert tomllib.loads(text)["give_again"] == ["data", "items"]
    assert tomllib.loads(text)["test"] == "s3://logs/*"
