"""Where a model's embedding tables live among the ranks: whole on each, or sharded."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Protocol

from torch import Tensor, nn

from headrace.kernels.adagrad import RowGradients
from headrace.tasks.hyperparameters import Hyperparameters


class Parallelism(Protocol):
    """How a model is laid out over the ranks, and how its embedding tables are trained there.

    The training step all-reduces, clips and applies the gradients of all other parameters.
    A table's gradient is that of the loss summed over the targets of all ranks, and not of its mean. An id's
    step then depends on the evidence about that id, and not on how many other rows share the batch.
    Every rank calls each method, in the same order.
    """

    @property
    def model(self) -> nn.Module:
        """The module to run, on this rank's device."""

    def fitting(self, hyperparameters: Hyperparameters) -> AbstractContextManager[None]:
        """Held during a fit, which starts with a fresh optimiser for the tables."""

    def dense_parameters(self) -> dict[str, nn.Parameter]:
        """What the loop's AdamW trains."""

    def sharded_rows(self) -> dict[str, int]:
        """By the name of each sharded weight, the rows of the whole. This rank has `whole[rank::ranks]`.

        So it has of the weight's optimiser state, and its gradient is already the sum over all ranks.
        """

    def set_table_rate(self, rate: float) -> None: ...

    def take_table_gradients(self) -> dict[str, RowGradients]:
        """What this rank's backward passes have found for each table, which is left without a gradient."""

    def step_tables(self, gradients: Mapping[str, RowGradients]) -> None:
        """Apply the gradients, which must be those of all ranks. A table without one stays as it is."""

    def broadcast_weights(self) -> None:
        """Give all ranks rank 0's values of the weights and buffers of which each has a copy."""

    def weights(self) -> dict[str, Tensor]:
        """This rank's weights and buffers. They are the live tensors: the loop copies into them."""

    def table_state(self) -> dict[str, Tensor]:
        """Likewise, the live tensors of the tables' optimiser."""
