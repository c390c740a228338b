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
from headrace.distributed.collectives import all_reduce
from headrace.distributed.ranks import check_same_on_every_rank, on_every_rank
from headrace.distributed.row_shards import RowShard, blocks_of
from headrace.distributed.world import current_world
from headrace.inference.request import Request
from headrace.io.commit.job_committer import Identity
from headrace.io.fingerprint import Fingerprint, fields_of
from headrace.io.fingerprint_v1 import job_digests
from headrace.io.source import sampling_every_file
from headrace.models.embedding_table import shards_of, tables_of
from headrace.models.embeddings import FusedEmbedding
from headrace.models.ranking.base import TABLE
from headrace.models.scoring import needs_every_rank
from headrace.tasks.registry import family_of
from headrace.training.identity import model_fingerprint
from headrace.workflow.digest import by_name_or_source, plan_digest
from headrace.workflow.graph_text import op_text

_BLOCK_WORDS = 1 << 20
_WORD_TYPES = {1: torch.int8, 2: torch.int16}


def identity_of(raw: LazyTable, request: Request, model: nn.Module, device: torch.device) -> Identity:
    """Every rank calls this, and gets the first one's view of the files."""

    def of_data() -> Fingerprint:
        if current_world().rank:
            return {}
        workflow = plan_digest(request.inputs.plan, device, by_name_or_source)
        digests = {"input": raw.lineage.digest(), "workflow": workflow}
        facts: Fingerprint = {name: digest and {"digest": digest} for name, digest in digests.items()}
        if facts["input"] and raw.table_version:
            facts["input"]["version"] = raw.table_version
        return facts

    own = _checksums(model)
    shares = on_every_rank(lambda: own)
    if not needs_every_rank(model):
        # Buffers may differ a little after training under DistributedDataParallel.
        names = dict(model.named_parameters())
        check_same_on_every_rank("models", lambda: [each for each in own if each[0] in names])
    weights = sorted({entry for share in shares for entry in share})
    fingerprint = on_every_rank(of_data)[0] | {
        "model": model_fingerprint(model, _arguments(model)) | {"weights_digest": _digest_of(weights)},
        "options": fields_of(request.options),
    }

    def in_version_1() -> Identity:
        with sampling_every_file():
            earlier = fingerprint | {"input": (fingerprint["input"] or {}) | {"digest": raw.lineage.digest()}}
        # That release knew a lambda by its name alone.
        earlier["workflow"] = {"digest": plan_digest(request.inputs.plan, device, op_text)}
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
    """They are the same whether or not its tables are sharded. A ranking model's has one for each column."""
    shards, tables, found = shards_of(model), tables_of(model), []
    for name, entry in model.state_dict().items():
        shard, table = shards.get(name), tables.get(name)
        if name == TABLE and isinstance(table, FusedEmbedding) and family_of(model).can_shard:
            found += [
                (
                    f"{name}/{column}",
                    _of_shard(entry, shard, run) if shard else _checksum(entry[run.start : run.stop]),
                )
                for column, run in table.shape.runs.items()
            ]
        else:
            found.append((name, _of_shard(entry, shard, range(shard.rows)) if shard else _checksum(entry)))
    return found


def _checksum(entry: Any) -> str:
    """Sums of the bits times fixed random numbers, made where the tensor is: tables may take many GB."""
    if hasattr(entry, "local_shards"):
        return _digest_of([_checksum(shard.tensor) for shard in entry.local_shards()])
    if not isinstance(entry, Tensor):
        return _digest_of(entry)
    rows = torch.atleast_1d(entry.detach().to_dense())
    blocks = rows.split(max(1, _BLOCK_WORDS * len(rows) // rows.numel())) if rows.numel() else ()
    sums = [each for block in blocks for each in _sums(block)]
    return _digest_of([entry.dtype, list(entry.shape), torch.stack(sums).tolist() if sums else []])


def _of_shard(own: Tensor, shard: RowShard, rows: range) -> str:
    """The checksum of some rows of a sharded table. Each rank adds its own, with zeros for the rest."""
    sums = []
    for block in blocks_of(rows, max(1, _BLOCK_WORDS // own.shape[1])):
        values, (among, places) = own.new_zeros(len(block), own.shape[1]), shard.within(block)
        values[among] = own[places]
        sums += _sums(values)
    return _digest_of([own.dtype, [len(rows), own.shape[1]], all_reduce(torch.stack(sums)).tolist()])


def _sums(block: Tensor) -> list[Tensor]:
    words = block.contiguous().view(-1).view(_WORD_TYPES.get(block.itemsize, torch.int32))
    return [(part * _multipliers(part.device)[: len(part)]).sum() for part in words.split(_BLOCK_WORDS)]


@cache
def _multipliers(device: torch.device) -> Tensor:
    """They are odd, so a change to any one word changes the sum."""
    return torch.from_numpy(np.random.PCG64(0).random_raw(_BLOCK_WORDS).view(np.int64) | 1).to(device)
