"""DLRM's interaction: the dot product of each pair of an example's embeddings.

In PyTorch's own operations it is a batch of tiny matrix products between copies, which on a GPU takes a third
of a training step.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from headrace.kernels import cuda

# Tensor cores need the rows of a matrix to be aligned.
_ALIGNMENT = 8


def interact(lead: Tensor, rows: Tensor, *, lead_pairs: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each example's features, in `dtype`, and the sum of its rows' weights, as [examples, 1].

    `lead` is [examples, width]. `rows` is [examples, count, length]: a vector, and a weight if there is room.
    The features are `lead`, then the products in the order of `triu_indices`, and then may have zeros.
    With `lead_pairs`, `lead` is also the first of the vectors.
    """
    lead = lead.to(rows.dtype)
    if rows.is_cuda and rows.dtype == torch.float32 and dtype != torch.float16 and not cuda.is_traced():
        inputs = lead.contiguous(), rows.contiguous(), int(lead_pairs), dtype
        fused: tuple[Tensor, Tensor] = _Fused.apply(*inputs)  # type: ignore[no-untyped-call]
        return fused
    vectors, weights = rows.split([lead.shape[1], rows.shape[2] - lead.shape[1]], dim=2)
    vectors = torch.cat([lead.unsqueeze(1), vectors], dim=1) if lead_pairs else vectors.contiguous()
    count = vectors.shape[1]
    earlier, later = torch.triu_indices(count, count, offset=1, device=rows.device)
    places = (earlier * count + later).expand(rows.shape[0], -1)
    products = torch.bmm(vectors, vectors.mT).flatten(1).gather(1, places)
    return torch.cat([lead.to(dtype), products.to(dtype)], dim=1), weights.sum((1, 2)).unsqueeze(1)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, lead: Tensor, rows: Tensor, leads: int, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        (examples, row_count, length), width = rows.shape, lead.shape[1]
        pairs = (leads + row_count) * (leads + row_count - 1) // 2
        size = -(-(width + pairs) // _ALIGNMENT) * _ALIGNMENT
        features, weights = lead.new_empty(examples, size, dtype=dtype), lead.new_empty(examples, 1)
        context.save_for_backward(lead, rows)
        context.shape = shape = examples, size, leads, row_count, width, length
        kernel = f"interaction.forward_{dtype.itemsize}"
        cuda.launch(kernel, examples * cuda.WARP, features, weights, lead, rows, *shape)
        return features, weights

    @staticmethod
    @once_differentiable
    def backward(context: Any, of_features: Tensor, of_weights: Tensor) -> tuple[Tensor | None, ...]:
        lead, rows = context.saved_tensors
        gradients = torch.empty_like(lead), torch.empty_like(rows)
        given = of_features.contiguous(), of_weights.contiguous(), lead, rows
        kernel = f"interaction.backward_{of_features.itemsize}"
        cuda.launch(kernel, len(rows) * cuda.WARP, *gradients, *given, *context.shape)
        return *gradients, None, None
