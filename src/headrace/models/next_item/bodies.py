"""The body of a NextItem, its sequence encoder: choosing one, and running those that need padding."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from headrace.errors import HeadraceError
from headrace.models.next_item import hugging_face
from headrace.models.next_item.config import NextItemConfig
from headrace.models.next_item.packing import Tokens
from headrace.models.next_item.transformer import Transformer

BODIES = ("transformer", "gru", *hugging_face.NAMES)


def described_body(body: object) -> str | Mapping[str, Any] | None:
    """The `body` argument as the configuration holds it."""
    if isinstance(body, Mapping) or (isinstance(body, str) and body in BODIES):
        return body
    if hugging_face.is_configuration(body):
        return hugging_face.to_json(body)
    if isinstance(body, nn.Module) and not hugging_face.is_configuration(getattr(body, "config", None)):
        return None
    shown = repr(body) if isinstance(body, str) else f"a {type(body).__name__}"
    raise HeadraceError(
        f"body cannot be {shown}. Use one of {', '.join(map(repr, BODIES))}, the configuration of a "
        "Hugging Face model, or a module of your own."
    )


def build_body(config: NextItemConfig, given: object) -> nn.Module:
    """A module that maps inputs of [tokens, width] and their Tokens to states of [tokens, width]."""
    if config.body == "transformer":
        return Transformer(config)
    inner: nn.Module
    if isinstance(given, nn.Module):
        inner = given
    else:
        inner = _Recurrent(config) if config.body == "gru" else hugging_face.HuggingFaceBody(config)
    follows_order = isinstance(inner, hugging_face.HuggingFaceBody) and inner.follows_order
    name = (
        inner.name if isinstance(inner, _Recurrent | hugging_face.HuggingFaceBody) else type(inner).__name__
    )
    if config.objective == "permutation" and not follows_order:
        raise HeadraceError(
            f"The body {name} cannot read a session in a shuffled order, so with objective='permutation' it "
            "would see its targets. Use body='transformer' or 'xlnet', or objective='masked'."
        )
    if _looks_ahead(inner, name, config) and config.objective == "causal":
        raise HeadraceError(
            f"The body {name} looks at later items, so with objective='causal' it would see its targets. "
            "Use objective='masked', or a body that only looks back, such as 'transformer' or 'gpt2'."
        )
    return _Padded(inner, config)


class _Padded(nn.Module):
    """Gives each segment a row of its own, padded on the right, and packs the result again."""

    def __init__(self, inner: nn.Module, config: NextItemConfig) -> None:
        super().__init__()
        self.entry = nn.Sequential(nn.LayerNorm(config.width), nn.Dropout(config.dropout))
        self.inner = inner

    def forward(self, inputs: Tensor, tokens: Tokens) -> Tensor:
        rows, length = max(1, tokens.segments), tokens.limit
        segments = (tokens.index == tokens.first).cumsum(0) - 1
        places = (segments * length + tokens.index - tokens.first).masked_fill_(
            ~tokens.is_live, rows * length
        )

        def padded(values: Tensor) -> Tensor:
            spread = values.new_zeros(rows * length + 1, *values.shape[1:]).index_copy(0, places, values)
            return spread[:-1].view(rows, length, *values.shape[1:])

        present = padded(tokens.is_live)
        present[:, 0].fill_(True)  # Attention over nothing would give NaN.
        order = () if tokens.order is None else (padded(tokens.order),)
        states: Tensor = self.inner(padded(self.entry(inputs)), present, *order)
        return states.flatten(0, 1).index_select(0, places.clamp(max=rows * length - 1))


class _Recurrent(nn.Module):
    name = "gru"

    def __init__(self, config: NextItemConfig) -> None:
        super().__init__()
        self.gru = nn.GRU(config.width, config.width, config.layers, batch_first=True)
        self.output = nn.Sequential(nn.Dropout(config.inner_dropout), nn.Linear(config.width, config.width))

    def forward(self, inputs: Tensor, present: Tensor) -> Tensor:
        # Autocast may run cuDNN's recurrence in float16, whose small gradients vanish.
        with torch.autocast(inputs.device.type, enabled=False):
            states = self.gru(inputs.float())[0]
        output: Tensor = self.output(states)
        return output


@torch.no_grad()
def _looks_ahead(body: nn.Module, name: str, config: NextItemConfig) -> bool:
    """Try it: change a sequence's last input, and see whether an earlier state changes."""
    generator = torch.Generator().manual_seed(0)
    trial = copy.deepcopy(body).cpu().eval()
    for parameter in trial.parameters():  # Weights that start at zero would hide a path.
        parameter.add_(torch.randn(parameter.shape, generator=generator), alpha=0.05)
    inputs = torch.randn(1, config.max_length, config.width, generator=generator)
    changed = torch.cat([inputs[:, :-1], -inputs[:, -1:]], dim=1)
    present = torch.ones(inputs.shape[:2], dtype=torch.bool)
    contract = (
        f"The body {name} must map inputs of [sessions, {config.max_length}, {config.width}] and a mask of "
        f"[sessions, {config.max_length}] to states of the inputs' shape"
    )
    try:
        before, after = trial(inputs, present), trial(changed, present)
    except (TypeError, ValueError, RuntimeError, IndexError) as error:
        raise HeadraceError(f"{contract}, but it raised {error!r}.") from error
    if not isinstance(before, Tensor) or before.shape != inputs.shape:
        found = list(before.shape) if isinstance(before, Tensor) else f"a {type(before).__name__}"
        raise HeadraceError(f"{contract}, but it gave {found}.")
    return not torch.allclose(before[:, :-1], after[:, :-1], rtol=1e-6, atol=1e-6)
