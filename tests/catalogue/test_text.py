import json
import shutil
import socket
import sys

import numpy as np
import pyarrow as pa
import pytest
import torch

import headrace as hr
from headrace.models import text_encoder
from headrace.models.text_encoder import TextEncoder
from tests.catalogue.shop import COLD, ITEMS, ROWS, WITH_VECTORS, train, vectors_by_item

transformers = pytest.importorskip("transformers")

CPU = torch.device("cpu")
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = ["books", "garden", "kitchen", "music", "sport", "toys", "big", "small"]
TEXTS = ["toys", "big garden music big sport toys kitchen", "small books", "toys"]
TITLES = [f"{WORDS[6 + n % 2]} {each}" for n, each in enumerate(ITEMS["department"].to_pylist())]
TITLED = pa.table({"item_id": ITEMS["item_id"], "title": [None, " ", *TITLES[2:]]})


@pytest.fixture
def folder(tmp_path):
    """A tiny BERT with random weights."""
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(vocabulary), max_position_embeddings=16, **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path / "bert")
    transformers.BertTokenizer({word: n for n, word in enumerate(vocabulary)}).save_pretrained(
        tmp_path / "bert"
    )
    return tmp_path / "bert"


def states_of(source, texts, max_length):
    """One text at a time, and so without padding."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModel.from_pretrained(source)
    inputs = [tokenizer(text, return_tensors="pt", truncation=True, max_length=max_length) for text in texts]
    return [model(**each).last_hidden_state[0].detach().numpy() for each in inputs]


def describe(folder, pooling, *layers):
    kinds = ["Transformer", "Pooling", *layers]
    modules = [{"path": kind, "type": f"sentence_transformers.models.{kind}"} for kind in kinds]
    (folder / "Pooling").mkdir()
    (folder / "Pooling" / "config.json").write_text(json.dumps(pooling))
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 6}')


def test_minilm_by_name_gives_the_normalised_mean_of_its_states(device):
    texts = ["A red kettle", "Waterproof hiking boots for the winter", "Ein Kessel " * 200, "A blue teapot"]
    try:
        means = np.array([each.mean(0) for each in states_of(MINILM, texts, 256)])
    except OSError as error:
        pytest.skip(f"{MINILM} cannot be fetched: {error}")
    encoder = TextEncoder.fetch(MINILM)
    *found, null, empty, blank = encoder.encode(pa.array([*texts, None, "", " \n"]), device).to_pylist()
    np.testing.assert_allclose(found, means / np.linalg.norm(means, axis=1, keepdims=True), atol=1e-5)
    assert null is empty is blank is None
    assert len(encoder.settings["revision"]) == 40


@pytest.mark.parametrize(
    ("pooling", "expected"),
    [
        (None, lambda states: states.mean(0)),
        ({"pooling_mode_cls_token": True}, lambda states: states[0]),
        ({"pooling_mode": "lasttoken"}, lambda states: states[-1]),
        ({"pooling_mode_mean_sqrt_len_tokens": True}, lambda states: states.sum(0) / len(states) ** 0.5),
        (
            {"pooling_mode_weightedmean_tokens": True, "pooling_mode_max_tokens": True},
            lambda states: [*states.max(0), *np.average(states, 0, np.arange(len(states)) + 1)],
        ),
    ],
)
def test_a_folders_own_pooling_and_length_are_followed(folder, pooling, expected, device, monkeypatch):
    monkeypatch.setattr(text_encoder, "_TOKENS_AT_ONCE", {device.type: 18})
    if pooling:
        describe(folder, pooling)
    found = TextEncoder.fetch(str(folder)).encode(pa.array(TEXTS), device).to_pylist()
    np.testing.assert_allclose(
        found, list(map(expected, states_of(folder, TEXTS, 6 if pooling else 16))), atol=1e-5
    )


@pytest.mark.parametrize("family", WITH_VECTORS)
def test_a_moved_model_encodes_new_items_as_training_did(family, folder, device, tmp_path, monkeypatch):
    before = vectors_by_item(
        train(family, device, items=TITLED, text="title", text_model=folder, out=tmp_path / "run")
    )
    shutil.rmtree(folder)
    monkeypatch.setattr(socket.socket, "connect", None)
    title = TITLED["title"][TITLED["item_id"].to_pylist().index(COLD[-1])].as_py()
    new = {"item_id": ["a", "b", "c"], "title": [title, "", None]}
    with monkeypatch.context() as without:
        without.setitem(sys.modules, "transformers", None)
        loaded = hr.Recommender.load((tmp_path / "run").rename(tmp_path / "moved"), device=device)
        assert loaded.predict(ROWS, where=[("title", "=", title)]).num_rows == 13
        assert (
            loaded.with_items({"item_id": [COLD[-1]], "stock": [0]}).item_vectors() == loaded.item_vectors()
        )
        with pytest.raises(hr.HeadraceError, match=r"headrace\[transformers\]"):
            loaded.with_items(new)
    loaded.save(tmp_path / "moved", overwrite=True)
    shutil.rmtree(tmp_path / "moved")
    after = vectors_by_item(loaded.with_items(new))
    np.testing.assert_allclose(after["a"], before[COLD[-1]], atol=1e-4)
    np.testing.assert_array_equal(after["b"], after["c"])
    assert not np.allclose(after["a"], after["b"], atol=1e-3)


@pytest.mark.parametrize("model_type", ["own", "roberta-prelayernorm"])
def test_a_model_that_needs_its_own_code_is_refused_and_the_code_is_not_run(folder, model_type, tmp_path):
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": model_type, "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(hr.HeadraceError, match=r"cannot be used.*--text-model"):
        TextEncoder.fetch(str(folder))
    assert not (tmp_path / "ran").exists()


def test_a_layer_that_would_be_skipped_is_refused(folder):
    describe(folder, {"pooling_mode_cls_token": True}, "Dense")
    with pytest.raises(hr.HeadraceError, match="a Dense layer"):
        TextEncoder.fetch(str(folder))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"text": "title", "items": None}, "text= names columns of an item table"),
        ({}, "text_model= .* Give both"),
        ({"text": "title", "text_model": "./absent"}, "no such folder"),
        ({"text": "titel"}, "no column 'titel'.*text="),
        ({"text": "price", "items": ITEMS}, "text= names 'price', which is double"),
        ({"text": "title", "multi_valued": "title"}, "both multi_valued= and text="),
        ({"text": "title", "ignore": "title"}, "both text= and ignore="),
        ({"text": "title", "model": "ease"}, "text= is for the two-tower model"),
    ],
)
def test_arguments_that_do_not_go_together_are_refused(folder, arguments, message):
    arguments = {"items": TITLED, "text_model": folder} | arguments
    with pytest.raises(hr.HeadraceError, match=message):
        train(arguments.pop("model", "two-tower"), CPU, **arguments)
