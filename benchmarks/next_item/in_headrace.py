"""`hr.Trainer` on the same work as the peers, but shuffling and batching each epoch itself."""

import time
from contextlib import contextmanager
from itertools import pairwise

import pyarrow as pa
import torch

import headrace as hr
from benchmarks.next_item.peers import Epochs, Work
from headrace import ops
from headrace.runtime.progress import showing_progress


def train(work: Work) -> Epochs:
    # The items are ids already, and this vocabulary leaves them as they are.
    same_ids = ops.Categorify(vocabs={"item": pa.array(range(3, work.cardinality))})
    raw = hr.Dataset(pa.table({"item": work.sessions}), device=work.device)
    sessions = hr.Workflow(["item"] >> same_ids).fit_transform(raw)
    torch.manual_seed(0)
    model = hr.models.NextItem(
        sessions.schema,
        width=work.width,
        max_length=work.max_length,
        layers=work.layers,
        attention_heads=work.heads,
        dropout=work.dropout,
        heads=[hr.models.NextItemHead(cosine=False, label_smoothing=0.0, softmax="full")],
    )
    trainer = hr.Trainer(
        model,
        epochs=work.epochs,
        batch_size=work.batch_size,
        learning_rate=work.learning_rate,
        device=work.device,
    )
    ends = [time.perf_counter()]

    @contextmanager
    def noting_epochs(description, rows):
        """An epoch ends by reading its loss, so the device has finished it."""
        yield lambda rows: None
        if description.startswith("Epoch"):
            ends.append(time.perf_counter())

    with showing_progress(noting_epochs):
        trainer.fit(sessions)
    seconds = [end - start for start, end in pairwise(ends)]
    losses = [check["train_loss"] for check in trainer.history]
    return Epochs(seconds, losses, sum(each.numel() for each in model.parameters()))
