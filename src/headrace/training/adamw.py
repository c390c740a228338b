"""PyTorch's fused AdamW, with a state that exists from the start and has the parameters' names."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from headrace.tasks.hyperparameters import Hyperparameters

_EPSILON = 1e-8


class AdamW:
    """`learning_rate` is on the parameters' device, and may change between steps."""

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], plan: Hyperparameters, learning_rate: Tensor
    ) -> None:
        self._plan, self._learning_rate = plan, learning_rate
        self._means = {name: torch.zeros_like(weight) for name, weight in parameters.items()}
        self._squares = {name: torch.zeros_like(weight) for name, weight in parameters.items()}
        self._steps = {name: learning_rate.new_zeros(()) for name in parameters}
        self._by_decay: dict[float, dict[str, Tensor]] = {}
        for name, weight in parameters.items():
            decay = plan.weight_decay if plan.decays_vectors or weight.dim() > 1 else 0.0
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
                beta1=self._plan.betas[0],
                beta2=self._plan.betas[1],
                lr=self._learning_rate,
                weight_decay=decay,
                eps=_EPSILON,
                maximize=False,
            )
