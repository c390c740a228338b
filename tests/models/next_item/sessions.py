"""Small schemas, batches and models for the tests of NextItem."""

from itertools import accumulate

import pyarrow as pa
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from headrace import Dataset, Workflow, ops
from headrace.loader import Batch, Ragged
from headrace.models import NextItem
from headrace.schema import ColumnSchema, Schema

IDS = pa.list_(pa.int32())
MISS = 2**31 - 1

PAIRINGS = [
    *(("transformer", objective) for objective in ("causal", "masked", "permutation", "replaced")),
    *(("xlnet", objective) for objective in ("causal", "masked", "permutation", "replaced")),
    *((body, objective) for body in ("gru", "gpt2") for objective in ("causal", "masked", "replaced")),
    ("bert", "masked"),
    ("bert", "replaced"),
]
every_pairing = pytest.mark.parametrize(("body", "objective"), PAIRINGS)
every_objective = pytest.mark.parametrize("objective", ["causal", "masked", "permutation", "replaced"])


def schema_of(*others, cardinality=20):
    return Schema([ColumnSchema("item", IDS, {"categorical", "item_id"}, cardinality), *others])


def item_table(cardinality, features=("genre", "tags", "price", "picture"), rows=None):
    """Each feature tells even ids from odd ones."""
    ids = list(rows or range(3, cardinality))
    columns = {
        "genre": ["ab"[each % 2] for each in ids],
        "tags": [[["a"], ["a", "b", "c"]][each % 2] for each in ids],
        "price": [each % 2 * 2.0 - 1 for each in ids],
        "picture": [[each % 2 * 2.0, 2.0 - each % 2 * 2] for each in ids],
    }
    encode = ops.Categorify(vocabs={name: ["a", "b", "c"] for name in {"genre", "tags"} & {*features}})
    others = {"price": ops.AddTags(["continuous"]), "picture": ops.AddTags(["embedding"])}
    nodes = [[name] >> others[name] for name in features if name in others]
    if categorical := [name for name in features if name not in others]:
        nodes.append(categorical >> encode)
    workflow = Workflow(sum(nodes[1:], nodes[0]) + "item")
    return workflow.fit_transform(Dataset(pa.table({"item": ids, **columns}), device="cpu"))


def ragged(lists, *, slack=0, dtype=torch.int32):
    values = torch.tensor([value for row in lists for value in row], dtype=dtype)
    values = torch.cat([values, values.new_zeros(slack, *values.shape[1:])])
    return Ragged(values, torch.tensor([0, *accumulate(map(len, lists))]))


def batch_of(lists, device="cpu", *, slack=0, **others):
    return Batch({"item": ragged(lists, slack=slack), **others}).to(device)


def random_lists(lengths, cardinality=20, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, cardinality, (length,), generator=generator).tolist() for length in lengths]


def new_model(device="cpu", schema=None, **arguments):
    if arguments.get("body") in ("gpt2", "bert", "xlnet"):
        pytest.importorskip("transformers")
    torch.manual_seed(0)
    arguments = {"width": 16, "max_length": 6, "dropout": 0.0, **arguments}
    model = NextItem(schema or schema_of(), **arguments)
    return model if device == "cpu" else model.to(device)


def stirred_model(device="cpu", schema=None, **arguments):
    """In evaluation mode, with weights large enough for every input to move every score."""
    model = new_model(schema=schema, **arguments)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
    return model.to(device).eval()


def all_scores(model, batch, **arguments):
    """[rows, ids], with minus infinity for what top_k does not give."""
    ids, scores = model.top_k(batch, len(model.popularity), **arguments)
    table = scores.new_full((batch.num_rows, len(model.popularity)), -torch.inf)
    return table.scatter(1, ids.clamp(min=0), scores).cpu()


def train(model, batch, steps, learning_rate=0.003):
    optimizer = torch.optim.Adam(model.parameters(), learning_rate, fused=True)
    weights = torch.tensor(model.head_weights, device=model.popularity.device)
    shares = weights / model.target_counts(batch)
    for _ in range(steps):
        optimizer.zero_grad()
        (model.losses(batch) * shares).sum().backward()
        optimizer.step()
    return model


class Operations(TorchDispatchMode):
    """Records the names of the operations that run, and the size of their largest result."""

    def __init__(self):
        super().__init__()
        self.names, self.largest = set(), 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        self.names.add(function.__name__.partition(".")[0])
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
        return result


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, check_device=False)
