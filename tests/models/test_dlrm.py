from itertools import combinations

import numpy as np
import pytest

import headrace as hr
from tests.models.ranking_rows import IDS, ROWS, SCHEMA, batch_on, scrambled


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
        ids = [each for each in row[name] or [] if each] if SCHEMA[name].is_list else [row[name]]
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
    model = scrambled(hr.models.DLRM(SCHEMA.select(names), width=4, bottom_layers=[5], top_layers=[7, 6]))
    weights = {name: tensor.double().numpy() for name, tensor in model.state_dict().items()}
    expected = [logit_by_hand(row, weights) for row in ROWS.select(names).to_pylist()]

    model, batch = model.to(device), batch_on(device)
    np.testing.assert_allclose(model(batch).detach().cpu(), expected, rtol=1e-4, atol=1e-5)
    for row in range(4):
        assert model(batch.slice(row, row + 1)).item() == pytest.approx(expected[row], rel=1e-4, abs=1e-5)
