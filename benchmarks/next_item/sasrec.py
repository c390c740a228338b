"""SASRec in plain PyTorch: padded batches, fused attention, tied weights and a full softmax."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

from benchmarks.next_item.peers import Epochs, Work, padded_batches, timed_epochs


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, nn.Dropout(dropout)
        self.after_attention, self.after_network = nn.LayerNorm(width), nn.LayerNorm(width)
        self.project, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.network = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, states):
        projected = self.project(states).unflatten(2, (3, self.heads, -1))
        attended = scaled_dot_product_attention(
            *projected.permute(2, 0, 3, 1, 4), dropout_p=self.dropout.p, is_causal=True
        )
        states = self.after_attention(states + self.dropout(self.merge(attended.transpose(1, 2).flatten(2))))
        return self.after_network(states + self.dropout(self.network(states)))


class SASRec(nn.Module):
    def __init__(self, work: Work) -> None:
        super().__init__()
        # A multiple of 8 rows lets a GPU use its fastest matrix products.
        self.items = nn.Embedding(-(-work.cardinality // 8) * 8, work.width)
        nn.init.normal_(self.items.weight, std=0.02)
        self.positions = nn.Parameter(0.02 * torch.randn(work.max_length, work.width))
        inner_dropout = 0.4 * work.dropout  # As in Headrace's model.
        blocks = [Block(work.width, work.heads, inner_dropout) for _ in range(work.layers)]
        self.body = nn.Sequential(nn.LayerNorm(work.width), nn.Dropout(work.dropout), *blocks)

    def forward(self, batch):
        inputs, places, targets = batch
        states = self.body(self.items(inputs) + self.positions).flatten(0, 1)
        if places is not None:
            states = states.index_select(0, places)
        return cross_entropy(states @ self.items.weight.T, targets, ignore_index=0)


def train(work: Work, *, scores_padding: bool) -> Epochs:
    """The usual code scores every position. The faster way scores only those with a target."""
    torch.manual_seed(0)
    batches = []
    for padded in padded_batches(work):
        inputs, targets = padded[:, :-1].contiguous(), padded[:, 1:].flatten()
        places = targets.nonzero().view(-1)
        batches.append((inputs, None, targets) if scores_padding else (inputs, places, targets[places]))
    model = SASRec(work)
    return timed_epochs(work, model, batches, model)
