"""The optimisers: AdamW for dense weights, row-wise Adagrad for embedding tables, and a moving average.

Their state and their rates are tensors that exist from the start, so a CUDA graph can replay their steps.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from headrace.errors import HeadraceError
from headrace.kernels.adagrad import MAX_ROWS, RowGradients, update_rows
from headrace.tasks.hyperparameters import Hyperparameters

_EPSILON = 1e-8

# Every row starts as if it had seen some hundreds of examples, so that a rare id moves little.
INITIAL_SQUARES = 100.0

# Early on, the average spans about this share of the steps so far, so the first weights soon fade.
_EARLY_SPAN = 1 / 9


class AdamW:
    """PyTorch's fused AdamW, with a state that is keyed by the parameters' names.

    `learning_rate` is on the parameters' device, and may change between steps.
    """

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], hyperparameters: Hyperparameters, learning_rate: Tensor
    ) -> None:
        self._hyperparameters, self._learning_rate = hyperparameters, learning_rate
        self._means = {name: torch.zeros_like(weight) for name, weight in parameters.items()}
        self._squares = {name: torch.zeros_like(weight) for name, weight in parameters.items()}
        self._steps = {name: learning_rate.new_zeros(()) for name in parameters}
        self._by_decay: dict[float, dict[str, Tensor]] = {}
        for name, weight in parameters.items():
            decay = (
                hyperparameters.weight_decay if hyperparameters.decays_vectors or weight.dim() > 1 else 0.0
            )
            self._by_decay.setdefault(decay, {})[name] = weight

    def state(self) -> dict[str, Tensor]:
        """The live tensors."""
        kinds = {"mean": self._means, "square": self._squares, "steps": self._steps}
        return {f"{kind}/{name}": each for kind, tensors in kinds.items() for name, each in tensors.items()}

    @torch.no_grad()
    def step(self, gradients: Mapping[str, Tensor], divisor: Tensor) -> None:
        """Apply the gradients over `divisor`. A parameter without one stays as it is."""
        for decay, weights in self._by_decay.items():
            names = [name for name in weights if name in gradients]
            adamw(
                params=[weights[name] for name in names],
                grads=[gradients[name] for name in names],
                exp_avgs=[self._means[name] for name in names],
                exp_avg_sqs=[self._squares[name] for name in names],
                max_exp_avg_sqs=[],
                state_steps=[self._steps[name] for name in names],
                fused=True,
                capturable=divisor.is_cuda,
                grad_scale=divisor,
                amsgrad=False,
                beta1=self._hyperparameters.betas[0],
                beta2=self._hyperparameters.betas[1],
                lr=self._learning_rate,
                weight_decay=decay,
                eps=_EPSILON,
                maximize=False,
            )


class RowAdagrad:
    """Adagrad with one accumulator per row of `table`, which updates only the rows that a batch touches.

    `learning_rate` is on the table's device, and may change between steps.
    """

    def __init__(self, table: Tensor, learning_rate: Tensor) -> None:
        if table.dtype not in (torch.float32, torch.float64):
            raise HeadraceError(
                f"An embedding table is {table.dtype}, too coarse for small steps. Call model.float(): "
                "the Trainer uses bfloat16 where that is safe."
            )
        if len(table) > MAX_ROWS:
            raise HeadraceError(
                f"An embedding table has {len(table):,} rows, and one device can train {MAX_ROWS:,}. "
                "Pass shard_tables=True, or give Categorify a max_size."
            )
        self._table = table.detach()
        self._learning_rate = learning_rate
        self.squares = torch.full((len(table),), INITIAL_SQUARES, dtype=table.dtype, device=table.device)

    def step(self, gradients: RowGradients) -> None:
        update_rows(self._table, self.squares, self._learning_rate.to(self._table.dtype), gradients)


def ema_update_rate(decay: float, step: int) -> float:
    """The share of the average that a step, counted from 0, replaces. The first replaces all of it."""
    return max(1 - decay, 1 / (1 + _EARLY_SPAN * step))


class WeightAverage:
    """An exponential moving average (EMA) of weights. Without weights it does nothing.

    `rate` is on the weights' device, and may change between steps.
    """

    def __init__(self, weights: Mapping[str, Tensor], rate: Tensor) -> None:
        self._weights, self._rate = [weight.detach() for weight in weights.values()], rate
        self._averages = [weight.clone() for weight in self._weights]
        self.state = dict(zip(weights, self._averages, strict=True))

    def update(self) -> None:
        if self._weights:
            # _foreach_lerp_ takes one rate for all only as a number, which a CUDA graph would fix for ever.
            changes = torch._foreach_sub(self._weights, self._averages)
            torch._foreach_mul_(changes, self._rate)
            torch._foreach_add_(self._averages, changes)

    def replace_weights(self) -> None:
        if self._weights:
            torch._foreach_copy_(self._weights, self._averages)

    @contextmanager
    def in_place_of_weights(self) -> Iterator[None]:
        own = [weight.clone() for weight in self._weights]
        self.replace_weights()
        try:
            yield
        finally:
            if own:
                torch._foreach_copy_(self._weights, own)
