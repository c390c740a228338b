"""Several vocabularies as the state for their columns standing end to end."""

from collections.abc import Sequence

import torch

from headrace.kernels.hashing import IndexStack
from headrace.ops.vocabulary import Vocabulary


class StackedVocabularies:
    def __init__(self, vocabularies: Sequence[Vocabulary]) -> None:
        self.dtypes, self.layout = vocabularies[0].dtypes, vocabularies[0].layout
        self._vocabularies = vocabularies
        self._indexes: dict[torch.device, IndexStack] = {}

    def index(self, device: torch.device) -> IndexStack:
        if device not in self._indexes:
            self._indexes[device] = IndexStack([each.index(device) for each in self._vocabularies])
        return self._indexes[device]
