"""The part of a NextItem that is exported: from sessions to what the items are searched with."""

from torch import Tensor, nn

from headrace.errors import HeadraceError
from headrace.loader import Batch
from headrace.models.next_item.model import NextItem
from headrace.models.next_item.packing import PackedSessions


class SessionQueries(nn.Module):
    """Maps a Batch to each "query" and, if the model boosts repeats, the "boosted_ids" and their "boosts"."""

    def __init__(self, model: NextItem) -> None:
        super().__init__()
        if (body := model.config.body) not in ("transformer", "gru"):
            kind = "a module of your own" if body is None else "a Hugging Face model"
            raise HeadraceError(
                f"The body of this NextItem is {kind}, which cannot be exported. Train it with the body "
                "'transformer' or 'gru' (--model), export the format 'vectors', or use `headrace serve`."
            )
        self.model, self._search = model, model._item_search()

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        queries = self.model._queries(
            PackedSessions(batch, self.model.item), self._search, False, None, False
        )
        outputs = {"query": queries.with_bias_columns()}
        if queries.boosts is not None:
            ids = queries.boosts.ids.masked_fill(queries.is_unknown.unsqueeze(1), 0)
            outputs |= {"boosted_ids": ids, "boosts": queries.boosts.values.masked_fill(ids == 0, 0)}
        return outputs
