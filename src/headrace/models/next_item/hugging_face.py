"""Bodies from the `transformers` library, which is imported only when one is asked for."""

import json
import sys
from typing import Any

import torch
from torch import Tensor, nn

from headrace.errors import HeadraceError, install_hint
from headrace.models.next_item.config import NextItemConfig
from headrace.models.next_item.transformer import check_heads_divide_width

NAMES = ("gpt2", "bert", "xlnet")

# The model is given vectors, so its own vocabulary would only take up room.
_NO_VOCABULARY = {"vocab_size": 2, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}


def is_configuration(body: object) -> bool:
    library = sys.modules.get("transformers")
    return library is not None and isinstance(body, library.PretrainedConfig)


def to_json(configuration: Any) -> dict[str, Any]:
    settings: dict[str, Any] = json.loads(configuration.to_json_string(use_diff=False))
    return settings


class HuggingFaceBody(nn.Module):
    """Maps inputs of [sessions, length, width], padded on the right, to states of the same shape."""

    def __init__(self, config: NextItemConfig) -> None:
        super().__init__()
        try:
            from transformers import AutoConfig, AutoModel
        except ImportError as error:
            raise HeadraceError(
                f"A Hugging Face body needs transformers. {install_hint('transformers')}"
            ) from error
        settings = _settings(config) if isinstance(config.body, str) else dict(config.body or {})
        # These can name code to download, which a saved model must not be able to do.
        settings = {key: value for key, value in settings.items() if "implementation" not in key}
        self.name = str(settings.get("model_type"))
        try:
            configuration = AutoConfig.for_model(**settings | _NO_VOCABULARY)
            self.model = AutoModel.from_config(configuration, dtype=torch.float32, trust_remote_code=False)
        except (TypeError, ValueError) as error:
            cause = str(error).partition("Should contain")[0]
            raise HeadraceError(
                f"The body {self.name} cannot be built from its configuration: {cause}"
            ) from error
        self._check_sizes(config)
        self.follows_order = self.name == "xlnet"
        self.causal = config.objective == "causal"
        self._freeze_unused(config.width)

    def forward(self, inputs: Tensor, present: Tensor, order: Tensor | None = None) -> Tensor:
        arguments: dict[str, Any] = {"attention_mask": present.long()}
        if self.follows_order:
            if self.causal:
                order = torch.arange(inputs.shape[1], device=inputs.device).expand(present.shape)
            hidden = ~present.unsqueeze(1).expand(-1, inputs.shape[1], -1)
            if order is not None:
                hidden = hidden | (order.unsqueeze(1) > order.unsqueeze(2))
            arguments = {"perm_mask": hidden.float(), "use_mems": False}
        elif getattr(self.model.config, "use_cache", False):
            arguments["use_cache"] = False
        states: Tensor = self.model(inputs_embeds=inputs, **arguments)[0]
        return states

    def _check_sizes(self, config: NextItemConfig) -> None:
        width, positions = (
            self.model.config.hidden_size,
            getattr(self.model.config, "max_position_embeddings", -1),
        )
        if width != config.width:
            raise HeadraceError(f"The body {self.name} has width {width}. Give NextItem width={width} too.")
        if 0 < positions < config.max_length:
            raise HeadraceError(
                f"The body {self.name} has {positions} positions, but max_length is {config.max_length}. "
                "Give it more, or lower max_length."
            )

    def _freeze_unused(self, width: int) -> None:
        """Such as a pooler. DistributedDataParallel would wait for their gradients."""
        with torch.enable_grad():
            states = self.eval()(torch.zeros(1, 2, width), torch.ones(1, 2, dtype=torch.bool))
            parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
            gradients = torch.autograd.grad(states.sum(), parameters, allow_unused=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.requires_grad_(gradient is not None)
        self.train()


def _settings(config: NextItemConfig) -> dict[str, Any]:
    check_heads_divide_width(config)
    width, layers, heads, dropout = config.width, config.layers, config.attention_heads, config.inner_dropout
    by_name: dict[object, dict[str, Any]] = {
        "gpt2": {"n_embd": width, "n_layer": layers, "n_head": heads, "n_positions": config.max_length}
        | {"embd_pdrop": 0.0, "attn_pdrop": dropout, "resid_pdrop": dropout},
        "bert": {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}
        | {"intermediate_size": 4 * width, "max_position_embeddings": config.max_length}
        | {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout},
        "xlnet": {"d_model": width, "n_layer": layers, "n_head": heads, "d_inner": 4 * width}
        | {"d_head": width // heads, "dropout": dropout},
    }
    return {"model_type": config.body, **by_name[config.body]}
