from itertools import combinations

import numpy as np
import pyarrow as pa
import pytest
import torch

import headrace as hr
from headrace.loader.batching import Batcher
from headrace.table import Table

ROWS = pa.table(
    {
        "tags": pa.array([[3, 4], [], [4, 0, 0], None], pa.list_(pa.int32())),
        "user": pa.array([3, 1, 2, 5], pa.int32()),
        "price": pa.array([0.3, None, -40.0, 1.9], pa.float32()),
        "item": pa.array([3, 3, 0, 1], pa.int64()),
        "age": pa.array([0, 1, -1, 2], pa.int16()),
    }
)
IDS = {"user": 6, "item": 4, "tags": 5}
SCHEMA = hr.Schema(
    hr.ColumnSchema(
        field.name, field.type, {"categorical" if field.name in IDS else "continuous"}, IDS.get(field.name)
    )
    for field in ROWS.schema
)


def batch_on(device):
    return Batcher(SCHEMA).batch(Table.from_arrow(ROWS, device))


def logit_by_hand(row, weights):
    def layers(prefix, values):
        numbers = sorted({int(name.split(".")[1]) for name in weights if name.startswith(prefix)})
        for number in numbers:
            values = weights[f"{prefix}.{number}.weight"] @ values + weights[f"{prefix}.{number}.bias"]
            values = values if number == numbers[-1] else np.maximum(values, 0)
        return values

    logit, vectors, first_row = 0.0, [], 0
    table = weights.get("embedding.table.weight")
    for name in (name for name in IDS if name in row):
        ids = [each for each in row[name] or [] if each] if name == "tags" else [row[name]]
        mean = sum((table[first_row + each] for each in ids), np.zeros(table.shape[1])) / max(len(ids), 1)
        logit, first_row = logit + mean[-1], first_row + IDS[name]
        vectors.append(mean[:-1])
    if values := [value for name, value in row.items() if name not in IDS]:
        ramps = [
            0 if value is None else np.interp(value, [low, low + 0.5], [-0.5, 0.5])
            for value in values
            for low in np.arange(-2, 2, 0.5)
        ]
        numbers = np.array(
            [*(np.arcsinh(value or 0) for value in values), *(v is None for v in values), *ramps]
        )
        logit += weights["curves.weight"][0] @ numbers
        vectors.insert(0, layers("bottom", numbers))
    summary = vectors[0] if values else np.mean(vectors, axis=0)
    return logit + layers("top", np.array([*summary, *(a @ b for a, b in combinations(vectors, 2))]))[0]


@pytest.mark.parametrize(
    "names", [SCHEMA.names, ["price", "age"], ["user", "item"], ["item"], ["tags"]], ids=str
)
def test_logits_equal_a_row_by_row_calculation(device, names):
    torch.manual_seed(0)
    model = hr.models.DLRM(SCHEMA.select(names), width=4, bottom_layers=[5], top_layers=[7, 6])
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    weights = {name: tensor.double().numpy() for name, tensor in model.state_dict().items()}
    expected = [logit_by_hand(row, weights) for row in ROWS.select(names).to_pylist()]

    model, batch = model.to(device), batch_on(device)
    np.testing.assert_allclose(model(batch).detach().cpu(), expected, rtol=1e-4, atol=1e-5)
    for row in range(4):
        assert model(batch.slice(row, row + 1)).item() == pytest.approx(expected[row], rel=1e-4, abs=1e-5)


def test_padding_a_list_changes_nothing(device):
    model, batch = hr.models.DLRM(SCHEMA).to(device), batch_on(device)
    torch.testing.assert_close(model(hr.Pad(5, columns=["tags"])(batch)), model(batch))


def test_an_ordinary_optimiser_trains_every_parameter(device):
    torch.manual_seed(0)
    model = hr.models.DLRM(SCHEMA).to(device)
    before = [parameter.detach().clone() for parameter in model.parameters()]
    optimizer = torch.optim.Adam(model.parameters())
    model(batch_on(device)).sum().backward()
    optimizer.step()
    for old, new in zip(before, model.parameters(), strict=True):
        assert new.isfinite().all()
        assert not torch.equal(old, new)


def test_a_target_is_never_a_feature():
    schema = hr.Schema(
        [SCHEMA["user"], SCHEMA["item"].with_tags("target"), hr.ColumnSchema("note", pa.string())]
    )
    assert hr.models.DLRM(schema).schema.names == ["user"]


@pytest.mark.parametrize(
    ("column", "arguments", "message"),
    [
        (hr.ColumnSchema("a", pa.int32()), {}, "no column tagged"),
        (hr.ColumnSchema("a", pa.string(), {"categorical"}), {}, "'a' is not encoded.*Categorify"),
        (hr.ColumnSchema("a", pa.list_(pa.float32()), {"continuous"}), {}, "one number per row"),
        (SCHEMA["user"].with_tags("continuous"), {}, "tagged both"),
        (SCHEMA["user"], {"width": 0}, "width"),
        (SCHEMA["user"], {"top_layers": 64}, "top_layers"),
        (SCHEMA["user"], {"dropout": 1}, "dropout"),
    ],
)
def test_what_cannot_be_built_is_refused(column, arguments, message):
    with pytest.raises(hr.HeadraceError, match=message):
        hr.models.DLRM(hr.Schema([column]), **arguments)
