"""A pretrained Hugging Face encoder, which turns free text into vectors.

It keeps its own copy of the model's files, so it encodes the same way whatever becomes of the name or the
folder that it came from. Only `fetch` and `encode` need transformers, and neither runs a model's own code.
"""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor
from torch.nn.functional import normalize

from headrace.errors import HeadraceError, install_hint
from headrace.runtime.forking import ForkSafeLock

DEFAULT_TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"

# sentence-transformers' flag for each pooling, in the order in which it joins their results.
_POOLINGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_TOKENS_AT_ONCE = {"cpu": 1 << 12, "cuda": 1 << 16}
_TEXTS_AT_ONCE = 1 << 14
_MAX_TOKENS_IF_UNSTATED = 512


class EncoderSettings(TypedDict):
    """How the model's states become a vector. `name` and `revision` only record where it came from."""

    name: str
    revision: str | None
    pooling: list[str]
    normalize: bool
    max_length: int
    lower_case: bool
    prompt: str
    width: int


class TextEncoder:
    """An encoder's `settings` and the content of its files. Threads may share it."""

    def __init__(self, settings: EncoderSettings, files: Mapping[str, pa.Buffer]) -> None:
        self.settings, self._files = settings, files
        self._lock, self._loaded = ForkSafeLock(), dict[torch.device, tuple[Any, Any]]()

    def __reduce__(self) -> tuple[Any, ...]:
        return TextEncoder, (self.settings, self._files)

    @classmethod
    def fetch(cls, source: str) -> TextEncoder:
        """From a local folder, or from the Hugging Face Hub by `name` or `name@revision`."""
        _transformers()
        with _refusing(source):
            name, revision, folder = source, None, Path(source).expanduser()
            if folder.is_dir():
                name, tokenizer, model = folder.resolve().name, *_load(str(folder))
            elif source.startswith(("/", ".", "~")):
                raise ValueError("there is no such folder")
            else:
                name, _, wanted = source.partition("@")
                download = import_module("huggingface_hub").snapshot_download
                folder = Path(download(name, revision=wanted or None, allow_patterns=["*.json"]))
                revision = folder.name
                tokenizer, model = _load(name, revision=revision)
            settings = _settings_of(folder, name, revision, tokenizer, model.config)
            with tempfile.TemporaryDirectory() as copy:
                model.save_pretrained(copy)
                tokenizer.save_pretrained(copy)
                return cls.read(settings, Path(copy))

    @classmethod
    def read(cls, settings: EncoderSettings, folder: Path) -> TextEncoder:
        """The files are mapped: they take no memory until they are used, and outlive their folder."""

        def mapped(file: Path) -> pa.Buffer:
            with pa.memory_map(str(file)) as stream:
                return stream.read_buffer()

        files = [each for each in folder.rglob("*") if each.is_file()]
        return cls(settings, {file.relative_to(folder).as_posix(): mapped(file) for file in sorted(files)})

    def write(self, folder: Path) -> list[Path]:
        for name, content in self._files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return [folder / name for name in self._files]

    def encode(self, texts: pa.Array | pa.ChunkedArray, device: torch.device) -> pa.Array:
        """A list of float32 for each text, or null for one that is null or blank."""
        texts = texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts
        texts = pc.utf8_trim_whitespace(texts.cast(pa.large_string()))
        coded = pc.if_else(pc.equal(texts, ""), None, texts).dictionary_encode()
        distinct, width = coded.dictionary, self.settings["width"]
        vectors = np.empty((len(distinct), width), np.float32)
        for first in range(0, len(distinct), _TEXTS_AT_ONCE):
            rows = slice(first, first + _TEXTS_AT_ONCE)
            # A tokenizer is not safe in threads.
            with self._lock, torch.no_grad(), torch.autocast(device.type, enabled=False):
                self._fill(vectors[rows], distinct[rows].to_pylist(), device)
        offsets = np.arange(len(distinct) + 1, dtype=np.int64) * width
        return pa.LargeListArray.from_arrays(offsets, vectors.reshape(-1)).take(coded.indices)

    def release(self) -> None:
        """Give back the device's memory. The next `encode` loads the model again."""
        self._loaded = {}

    def _fill(self, vectors: Any, texts: list[str], device: torch.device) -> None:
        """Texts of like length go together, so that little of a batch is padding."""
        (tokenizer, model), settings = self._on(device), self.settings
        texts = [settings["prompt"] + text for text in texts]
        texts = [text.lower() for text in texts] if settings["lower_case"] else texts
        tokens = tokenizer(texts, truncation=True, max_length=settings["max_length"])
        lengths = np.array([len(ids) for ids in tokens["input_ids"]])
        order, start = np.argsort(-lengths, kind="stable"), 0
        while start < len(order):
            longest = max(1, lengths[order[start]])
            rows = order[start : start + max(1, _TOKENS_AT_ONCE[device.type] // longest)]
            batch = {}
            for name, lists in tokens.items():
                padded = np.full((len(rows), longest), (name == "input_ids" and tokenizer.pad_token_id) or 0)
                for place, row in enumerate(rows):
                    padded[place, : lengths[row]] = lists[row]
                batch[name] = torch.from_numpy(padded).to(device)
            is_token = torch.from_numpy(np.arange(longest) < lengths[rows, None]).to(device)
            states = model(**batch).last_hidden_state
            pooled = torch.cat([_pooled(states, is_token, each) for each in settings["pooling"]], dim=1)
            vectors[rows] = (normalize(pooled) if settings["normalize"] else pooled).cpu().numpy()
            start += len(rows)

    def _on(self, device: torch.device) -> tuple[Any, Any]:
        if device not in self._loaded:
            _transformers()
            with _refusing(self.settings["name"]), tempfile.TemporaryDirectory() as folder:
                self.write(Path(folder))
                tokenizer, model = _load(folder, local_files_only=True)
            self._loaded[device] = tokenizer, model.to(device).eval()
        return self._loaded[device]


def _pooled(states: Tensor, is_token: Tensor, pooling: str) -> Tensor:
    """One vector from each row of states, whose padding is on the right."""
    counts = is_token.sum(1, keepdim=True).clamp(min=1)
    if pooling == "cls":
        return states[:, 0]
    if pooling == "lasttoken":
        return states[torch.arange(len(states), device=states.device), counts[:, 0] - 1]
    if pooling == "max":
        return states.masked_fill(~is_token.unsqueeze(2), -torch.inf).amax(1)
    weights = is_token.cumsum(1) * is_token if pooling == "weightedmean" else is_token
    totals = counts.sqrt() if pooling == "mean_sqrt_len_tokens" else weights.sum(1, keepdim=True).clamp(min=1)
    return (states * weights.unsqueeze(2)).sum(1) / totals


def _transformers() -> Any:
    try:
        return import_module("transformers")
    except ImportError as error:
        raise HeadraceError(f"Encoding text needs transformers. {install_hint('transformers')}") from error


@contextmanager
def _refusing(source: str) -> Iterator[None]:
    """Whatever transformers raises names the model. Its progress bars and advice stay off the screen."""
    logs = _transformers().utils.logging
    verbosity, has_bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise HeadraceError(
            f"The text model {source!r} cannot be used: {cause:.300}. Give text_model (--text-model) the "
            "name or the folder of an encoder that transformers loads without remote code, such as "
            f"{DEFAULT_TEXT_MODEL}."
        ) from error
    finally:
        logs.set_verbosity(verbosity)
        if has_bars:
            logs.enable_progress_bar()


def _load(source: str, **options: Any) -> tuple[Any, Any]:
    library, options = _transformers(), options | {"trust_remote_code": False}
    model, report = library.AutoModel.from_pretrained(
        source, dtype=torch.float32, output_loading_info=True, **options
    )
    # Only the states are read, so it does not matter that a pooler's weights are random.
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith("pooler.")):
        raise ValueError(f"its files have no weights for {missing[0]!r}")
    if model.config.is_encoder_decoder:
        raise ValueError("it has a decoder too")
    tokenizer = library.AutoTokenizer.from_pretrained(source, **options)
    if len(tokenizer) <= len(set(tokenizer.all_special_tokens)):
        raise ValueError("it has no tokenizer's files")
    return tokenizer, model


def _settings_of(
    folder: Path, name: str, revision: str | None, tokenizer: Any, config: Any
) -> EncoderSettings:
    """Those that sentence-transformers' files ask for. Without them, the mean of the tokens' states."""

    def stated(file: str) -> Any:
        return json.loads((folder / file).read_bytes()) if (folder / file).is_file() else {}

    general, prompts = stated("sentence_bert_config.json"), stated("config_sentence_transformers.json")
    prompt = (prompts.get("prompts") or {}).get(prompts.get("default_prompt_name")) or ""
    pooling, normalizes = ["mean"], False
    for module in stated("modules.json"):
        kind = module["type"].rpartition(".")[2]
        if kind == "Pooling":
            own = json.loads((folder / module["path"] / "config.json").read_bytes())
            modes = own.get("pooling_mode") or [mode for flag, mode in _POOLINGS.items() if own.get(flag)]
            pooling = [modes] if isinstance(modes, str) else list(modes) or pooling
            if not set(pooling) <= set(_POOLINGS.values()) or (
                prompt and not own.get("include_prompt", True)
            ):
                raise ValueError(f"its pooling, {own}, is not one that Headrace has")
        elif kind == "Normalize":
            normalizes = True
        elif kind != "Transformer":
            raise ValueError(f"it has a {kind} layer after its encoder, which Headrace does not apply")
    positions = max(0, getattr(config, "max_position_embeddings", 0)) or _MAX_TOKENS_IF_UNSTATED
    return EncoderSettings(
        name=name,
        revision=revision,
        pooling=pooling,
        normalize=normalizes,
        max_length=general.get("max_seq_length") or min(tokenizer.model_max_length, positions),
        lower_case=bool(general.get("do_lower_case")),
        prompt=prompt,
        width=config.hidden_size * len(pooling),
    )
