"""Chooses between a dictionary and PLAIN for each column chunk, and lists the pages to write.

Arrays here are indexed by row group, column and page. Every row group has the same number of pages.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from headrace.io.parquet import spec
from headrace.io.parquet.leaves import Leaf
from headrace.io.parquet.page_layout import NEW_PAGE
from headrace.io.parquet.streams import Streams, plain_strings
from headrace.kernels.buffers import empty
from headrace.kernels.cpu import decode
from headrace.kernels.cpu.primitives import Array
from headrace.kernels.encode import DICTIONARY, MAX_ENTRIES, build_dictionaries
from headrace.runtime.threads import spread_on


@dataclass(frozen=True)
class PagePlan:
    """The pages that a table will be written as."""

    pages: Array
    """NEW_PAGE records in the order of the file."""
    nulls: Array
    """For each row group and column."""
    tensors: list[Tensor]
    """What the pages point to, beyond the streams."""


def plan_pages(
    streams: Sequence[Streams], leaves: Sequence[Leaf], groups: int, device: torch.device
) -> PagePlan:
    first_slot, slots = _by_page([column.slot_bounds for column in streams], groups)
    first_value, values = _by_page([column.value_bounds for column in streams], groups)
    widths = np.array([column.values.itemsize for column in streams])
    dictionaries, sizes, scratch = _dictionaries(streams, first_value[..., 0], values.sum(-1), widths, device)
    bits = np.frexp(np.maximum(sizes - 1, 1))[1]
    is_text = np.array([leaf.width == decode.STRING for leaf in leaves])
    counts = dictionaries["count"]
    pays = np.where(is_text, 2 * sizes <= counts, (counts - sizes) * widths * 8 > counts * bits)
    coded = (sizes > 0) & pays
    has_plain_pages = coded.sum(0) < groups
    streams = spread_on(
        device,
        lambda index: streams[index].expanded() if has_plain_pages[index] else streams[index],
        range(len(streams)),
    )

    pages = np.zeros((*slots.shape[:2], 1 + slots.shape[2]), NEW_PAGE)
    pages["chunk"] = np.arange(coded.size).reshape(*coded.shape, 1)
    dictionary, data, by_code = pages[..., 0], pages[..., 1:], coded[..., None]
    dictionary["type"], dictionary["slots"], dictionary["bits"] = spec.DICTIONARY_PAGE, sizes * coded, 8
    dictionary["source"], dictionary["count"] = dictionaries["entries"], sizes * widths
    data["slots"], data["max_level"] = slots, [[leaf.max_level] for leaf in leaves]
    for kind in ("repeats", "levels"):
        addresses = _addresses([getattr(column, kind) for column in streams])
        data[kind] = np.where(addresses, addresses + first_slot, 0)
    codes = dictionaries["codes"][..., None] + 2 * (first_value - first_value[..., :1])
    plain = _addresses([column.values for column in streams]) + first_value * widths[:, None]
    data["encoding"] = np.where(by_code, spec.RLE_DICTIONARY, spec.PLAIN)
    data["source"] = np.where(by_code, codes, plain)
    data["count"] = np.where(by_code, values, values * widths[:, None])
    data["bits"] = np.where(
        by_code, bits[..., None], [[1 if leaf.width == decode.BOOLEAN else 8] for leaf in leaves]
    )

    tensors = [scratch, *(column.values for column in streams)]
    for index in np.flatnonzero(is_text).tolist():
        tensors.append(_point_to_strings(pages[:, index], streams[index], scratch))
    listed = pages.reshape(-1)
    return PagePlan(listed[listed["slots"] > 0], (slots - values).sum(-1), tensors)


def _by_page(bounds: list[Array], groups: int) -> tuple[Array, Array]:
    stacked = np.stack(bounds)
    starts, sizes = (table.reshape(len(bounds), groups, -1) for table in (stacked[:, :-1], np.diff(stacked)))
    return starts.swapaxes(0, 1), sizes.swapaxes(0, 1)


def _addresses(tensors: list[Tensor | None]) -> Array:
    return np.array([[0 if tensor is None else tensor.data_ptr()] for tensor in tensors], np.int64)


def _dictionaries(
    streams: Sequence[Streams], first_value: Array, counts: Array, widths: Array, device: torch.device
) -> tuple[Array, Array, Tensor]:
    """The jobs, the size of each dictionary (0 for none), and the tensor that holds entries and codes."""
    jobs = np.zeros(counts.shape, DICTIONARY)
    picks = _addresses([column.picks for column in streams])[:, 0]
    jobs["values"] = _addresses([column.values for column in streams])[:, 0]
    jobs["values"] += np.where(picks, 0, first_value * widths)
    jobs["picks"] = np.where(picks, picks + first_value * 4, 0)
    jobs["choices"] = [len(column.values) for column in streams]
    jobs["count"], jobs["width"] = np.where(widths > 1, counts, 0), widths
    jobs["room"] = np.minimum(jobs["count"], jobs["choices"].clip(max=MAX_ENTRIES))
    entry_bytes = jobs["room"] * widths
    job_bytes = (entry_bytes + 2 * jobs["count"] + 7) // 8 * 8
    scratch = empty(int(job_bytes.sum()), torch.uint8, device)
    jobs["entries"] = scratch.data_ptr() + job_bytes.cumsum().reshape(counts.shape) - job_bytes
    jobs["codes"] = jobs["entries"] + entry_bytes
    return jobs, build_dictionaries(jobs.reshape(-1), device).reshape(counts.shape), scratch


def _point_to_strings(pages: Array, streams: Streams, scratch: Tensor) -> Tensor:
    """Give the pages that would hold row numbers of strings the strings themselves."""
    assert streams.strings is not None
    holds_rows = (pages["encoding"] == spec.PLAIN) & (pages["slots"] > 0)
    chosen = pages[holds_rows]
    rows = []
    for page_type, source, size in chosen[["type", "source", "count"]].tolist():
        home = scratch if page_type == spec.DICTIONARY_PAGE else streams.values
        start = (source - home.data_ptr()) // home.itemsize
        rows.append(home[start : start + size // home.itemsize].view(torch.int32))
    bounds = np.concatenate([[0], np.cumsum(chosen["count"] // 4)])
    encoded, byte_bounds = plain_strings(streams.strings, torch.cat(rows), bounds)
    pages["source"][holds_rows] = encoded.data_ptr() + byte_bounds[:-1]
    pages["count"][holds_rows] = np.diff(byte_bounds)
    return encoded
