"""What the ranks compare of their models before they train or evaluate together."""

from itertools import chain

import torch
from torch import Tensor, nn

from headrace.distributed.user_code import settings_of
from headrace.models.embedding_table import shards_of
from headrace.models.features import declared_features
from headrace.models.scoring import needs_every_rank, unwrapped
from headrace.schema import Schema
from headrace.tasks.registry import family_of

_LIBRARIES = ("torch.", "torchrec.", "fbgemm_gpu.", "transformers.", "headrace.")


def model_facts(model: nn.Module) -> dict[str, object]:
    """By name, all that must be equal. The weights need not be, since rank 0's are broadcast."""
    family, model = family_of(model), unwrapped(model)
    facts: dict[str, object] = {"the class": type(model).__name__}
    facts |= {f"the argument {name}": value for name, value in family.known_arguments(model).items()}
    facts["the configuration"] = repr(family.config_of(model))
    if (features := declared_features(model)) is not None:
        facts["the list of features"] = features.names
        facts |= {f"the feature {column.name!r}": Schema([column]).to_json() for column in features}
    shards = shards_of(model)
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        learns = ", trained" if tensor.requires_grad else ""
        shape = [shards[name].rows, *tensor.shape[1:], "sharded"] if name in shards else list(tensor.shape)
        facts[f"the tensor {name!r}"] = f"{shape} of {tensor.dtype}{learns}"
    if not needs_every_rank(model):
        # PyTorch's own layers print their arguments, such as a dropout's probability, and nothing else.
        layers = (each for each in model.named_modules() if type(each[1]).__module__.startswith("torch.nn."))
        facts |= {
            f"the layer {name!r}": f"{type(each).__name__}({each.extra_repr()})" for name, each in layers
        }
    for name, module in model.named_modules():
        if not type(module).__module__.startswith(_LIBRARIES):
            place = f"{name}." if name else ""
            facts |= {f"the attribute {place}{key}": value for key, value in settings_of(module).items()}
    return facts | {f"the digest of {name}": _digest(each) for name, each in family.held_data(model).items()}


def _digest(values: Tensor) -> float:
    """Each row has its own factor, so the order counts. It is a float, so the last bits do not."""
    rows = values.reshape(len(values), -1).nan_to_num().abs().sum(1, dtype=torch.float64)
    return float(rows @ torch.arange(1, len(rows) + 1, dtype=torch.float64, device=rows.device))
