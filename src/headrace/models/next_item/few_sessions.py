"""The queries of a few sessions on the CPU, in NumPy and two kernels, where PyTorch's calls outlast the work.

It covers a causal transformer over items without features of their events or sessions.
"""

import numpy as np
import torch
from torch import Tensor

from headrace.kernels.cpu import transformer as kernels
from headrace.loader import Ragged
from headrace.models.next_item.heads import TINY, ItemKeys
from headrace.models.next_item.transformer import Transformer


def states_and_queries(
    body: Transformer, catalogue: ItemKeys, sessions: Ragged, limit: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Each session's last state and its query, and whether the model knows none of the items it reads."""
    rows, ids, offsets = len(sessions), sessions.values.numpy(), sessions.offsets.numpy()
    read, first = np.empty((2, min(len(ids), rows * limit)), np.int64)
    last, is_unknown = np.empty(rows, np.int64), np.empty(rows, np.bool_)
    known = catalogue.statistics.is_known.numpy()
    count = kernels.latest_events(read, first, last, is_unknown, ids, offsets, known, limit)
    if catalogue.items.features is None:
        inputs = catalogue.items.ids.weight.numpy().take(read[:count], 0)
    else:
        inputs = catalogue.vectors(torch.from_numpy(read[:count])).numpy()
    states, head = body.last_states(inputs, first[:count], last, limit), catalogue.head
    queries = np.empty_like(states)
    kernels.directions(queries, states, head.cosine, catalogue.scale_for(states.shape[1]), TINY)
    return torch.from_numpy(states), torch.from_numpy(queries), torch.from_numpy(is_unknown)
