"""The heads that predict one label for each session."""

from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, mse_loss

from headrace.loader import Batch
from headrace.models.next_item.config import BinaryHead, NextItemConfig


class LabelHeads(nn.Module):
    def __init__(self, config: NextItemConfig) -> None:
        super().__init__()
        self.heads = config.label_heads
        self.output = nn.Linear(config.width, len(self.heads))

    def counts(self, batch: Batch) -> list[Tensor]:
        return [(~batch[head.column].isnan()).sum() for head in self.heads]

    def losses(self, summaries: Tensor, batch: Batch) -> list[Tensor]:
        losses = []
        for head, outputs in zip(self.heads, self.output(summaries).float().T, strict=True):
            labels = batch[head.column].float()
            loss = binary_cross_entropy_with_logits if isinstance(head, BinaryHead) else mse_loss
            losses.append((loss(outputs, labels.nan_to_num(), reduction="none") * ~labels.isnan()).sum())
        return losses

    def predictions(self, summaries: Tensor) -> dict[str, Tensor]:
        return {
            head.column: outputs.sigmoid() if isinstance(head, BinaryHead) else outputs.contiguous()
            for head, outputs in zip(self.heads, self.output(summaries).T, strict=True)
        }
