"""A list column of a batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal

import torch
from torch import Tensor

from headrace.errors import HeadraceError

Side = Literal["left", "right"]


@dataclass(frozen=True, eq=False)
class Ragged:
    """Lists of unequal length: row i is `values[offsets[i]:offsets[i + 1]]`. The int64 offsets start at 0.

    >>> history = Ragged(torch.tensor([7, 8, 9]), torch.tensor([0, 2, 2, 3]))
    >>> history.tolist()
    [[7, 8], [], [9]]
    >>> history.to_padded(side="left").tolist()
    [[7, 8], [0, 0], [0, 9]]
    """

    values: Tensor
    offsets: Tensor

    def __len__(self) -> int:
        return self.offsets.shape[0] - 1

    @property
    def lengths(self) -> Tensor:
        return self.offsets.diff()

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> Ragged:
        return Ragged(
            *(tensor.to(device, non_blocking=non_blocking) for tensor in (self.values, self.offsets))
        )

    def tolist(self) -> list[list[Any]]:
        return [row.tolist() for row in self.values.cpu().split(self.lengths.tolist())] if len(self) else []

    def to_padded(
        self,
        length: int | None = None,
        *,
        side: Side = "right",
        truncate: Side | None = None,
        value: float = 0,
    ) -> Tensor:
        """A tensor of shape [rows, length]. Without `length` it waits for the device to find the longest row.

        `side` is where the padding goes, and by default also the end that a longer row loses.
        """
        check_sides(side, truncate)
        if self.values.dtype == torch.uint64:
            # PyTorch can neither index nor fill this type.
            bits = Ragged(self.values.view(torch.int64), self.offsets)
            signed = value - 2**64 if value >= 2**63 else value
            return bits.to_padded(length, side=side, truncate=truncate, value=signed).view(torch.uint64)
        if length is None:
            length = int(self.lengths.max()) if len(self) else 0
        shape = (len(self), length, *self.values.shape[1:])
        if len(self.values) == 0:
            return self.values.new_full(shape, value)
        kept = self.lengths.clamp(max=length)
        starts = self.offsets[1:] - kept if (truncate or side) == "left" else self.offsets[:-1]
        places = torch.arange(length, device=kept.device).expand(len(self), -1)
        if side == "left":
            places = places - (length - kept)[:, None]
        is_padding = (places < 0) | (places >= kept[:, None])
        padded = self.values[(starts[:, None] + places).masked_fill_(is_padding, 0)]
        return padded.masked_fill_(is_padding.view(*shape[:2], *[1] * (len(shape) - 2)), value)


def concat_ragged(parts: Sequence[Ragged]) -> Ragged:
    bases = accumulate((len(part.values) for part in parts), initial=0)
    ends = [part.offsets[1:] + base for part, base in zip(parts, bases, strict=False)]
    return Ragged(torch.cat([part.values for part in parts]), torch.cat([parts[0].offsets[:1], *ends]))


def check_sides(side: object, truncate: object) -> None:
    for argument, given in (("side", side), ("truncate", truncate or side)):
        if given not in ("left", "right"):
            raise HeadraceError(f"{argument}={given!r} is unknown. Use 'left' or 'right'.")
