"""Several vocabularies as the state for their columns standing end to end."""

from collections.abc import Sequence

import torch
from torch import Tensor

from headrace.kernels.hashing import Keys
from headrace.ops.vocabulary import Finder, Vocabulary


class StackedVocabularies:
    def __init__(self, vocabularies: Sequence[Vocabulary]) -> None:
        self.dtypes, self.layout = vocabularies[0].dtypes, vocabularies[0].layout
        self._vocabularies = vocabularies
        self._indexes: dict[torch.device, _StackedIndexes] = {}

    def index(self, device: torch.device) -> "_StackedIndexes":
        if device not in self._indexes:
            self._indexes[device] = _StackedIndexes([each.index(device) for each in self._vocabularies])
        return self._indexes[device]


class _StackedIndexes:
    def __init__(self, indexes: Sequence[Finder]) -> None:
        self._indexes = indexes

    def find(self, queries: Keys) -> Tensor:
        count = len(self._indexes)
        rows = len(queries.words) // count
        words = queries.words.view(count, rows).unbind()
        offsets = (
            [None] * count if queries.offsets is None else queries.offsets.unfold(0, rows + 1, rows).unbind()
        )
        parts = zip(self._indexes, words, offsets, strict=True)
        return torch.cat([index.find(Keys(word, queries.data, bounds)) for index, word, bounds in parts])
