"""The fingerprint of a prediction job: its input, workflow, model and options.

None of it changes with the device or the number of ranks.
"""

import hashlib
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from headrace.dataset import LazyTable
from headrace.distributed.ranks import check_same_on_every_rank, on_every_rank
from headrace.distributed.world import current_world
from headrace.inference.request import Request
from headrace.io.commit.job_committer import Identity
from headrace.io.fingerprint import Fingerprint, fields_of
from headrace.io.fingerprint_v1 import job_digests
from headrace.io.source import sampling_every_file
from headrace.models.scoring import needs_every_rank
from headrace.tasks.registry import family_of
from headrace.training.identity import model_fingerprint
from headrace.training.parallel.sharding import named_runs
from headrace.workflow.digest import plan_digest

_BLOCK_WORDS = 1 << 20
_WORD_TYPES = {1: torch.int8, 2: torch.int16}


def identity_of(raw: LazyTable, request: Request, model: nn.Module, device: torch.device) -> Identity:
    """Every rank calls this, and gets the first one's view of the files. Code is known only by its name."""

    def of_data() -> Fingerprint:
        if current_world().rank:
            return {}
        workflow = plan_digest(request.inputs.plan, device, trust_names=True)
        digests = {"input": raw.lineage.digest(), "workflow": workflow}
        return {name: digest and {"digest": digest} for name, digest in digests.items()}

    shares = on_every_rank(lambda: _checksums(model))
    if not needs_every_rank(model):
        # Buffers may differ a little after training under DistributedDataParallel.
        names = dict(model.named_parameters())
        check_same_on_every_rank(
            "models", lambda: [each for each in shares[current_world().rank] if each[0] in names]
        )
    weights = sorted({entry for share in shares for entry in share})
    fingerprint = on_every_rank(of_data)[0] | {
        "model": model_fingerprint(model, _arguments(model)) | {"weights_digest": _digest_of(weights)},
        "options": fields_of(request.options),
    }

    def in_version_1() -> Identity:
        with sampling_every_file():
            earlier = fingerprint | {"input": {"digest": raw.lineage.digest()}}
        return Identity(earlier, job_digests(earlier, weights))

    return Identity(fingerprint, job_digests(fingerprint, weights), in_version_1)


def _arguments(model: nn.Module) -> dict[str, Any] | None:
    """Those of a registered class. One with a part of the user's own cannot be saved, but has a config."""
    family = family_of(model)
    if type(model) not in family.saved_classes.values():
        return None
    return family.known_arguments(model) or getattr(family.config_of(model), "to_json", dict)()


def _digest_of(described: object) -> str:
    return hashlib.sha256(repr(described).encode()).hexdigest()


def _checksums(model: nn.Module) -> list[tuple[str, str]]:
    return [(name, _checksum(entry)) for name, entry in named_runs(model).items()]


def _checksum(entry: Any) -> str:
    """Sums of the bits times fixed random numbers, made where the tensor is: tables may take many GB."""
    if hasattr(entry, "local_shards"):
        return _digest_of([_checksum(shard.tensor) for shard in entry.local_shards()])
    if not isinstance(entry, Tensor):
        return _digest_of(entry)
    rows = torch.atleast_1d(entry.detach().to_dense())
    word, sums = _WORD_TYPES.get(rows.itemsize, torch.int32), []
    for block in rows.split(max(1, _BLOCK_WORDS * len(rows) // rows.numel())) if rows.numel() else ():
        for words in block.contiguous().view(-1).view(word).split(_BLOCK_WORDS):
            sums.append((words * _multipliers(words.device)[: len(words)]).sum())
    return _digest_of([entry.dtype, list(entry.shape), torch.stack(sums).tolist() if sums else []])


@cache
def _multipliers(device: torch.device) -> Tensor:
    """They are odd, so a change to any one word changes the sum."""
    return torch.from_numpy(np.random.PCG64(0).random_raw(_BLOCK_WORDS).view(np.int64) | 1).to(device)
