"""What the peers share: padded batches that are already on the device, and the timing of their epochs.

It imports nothing of Headrace, since Transformers4Rec runs in an environment of its own.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Work:
    """A session has from 2 to `max_length + 1` ids, and each but the first is a target."""

    sessions: list[list[int]]
    cardinality: int
    max_length: int
    width: int
    layers: int
    heads: int
    dropout: float
    batch_size: int
    learning_rate: float
    epochs: int
    device: str


@dataclass(frozen=True)
class Epochs:
    seconds: list[float]
    losses: list[float]
    parameters: int


def padded_batches(work: Work) -> list[torch.Tensor]:
    """Shuffled once, outside the timing. Padding is on the right, so a causal mask is all that is needed."""
    padded = torch.tensor([ids + [0] * (work.max_length + 1 - len(ids)) for ids in work.sessions])
    order = torch.randperm(len(padded), generator=torch.Generator().manual_seed(0))
    return list(padded[order].to(work.device).split(work.batch_size))


def timed_epochs(work: Work, model: torch.nn.Module, batches: list, loss_of: Callable) -> Epochs:
    """With fused AdamW, bf16 on a GPU that has it, and one wait for the device in each epoch."""
    model.to(work.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), work.learning_rate, betas=(0.9, 0.98), fused=True)
    in_bfloat16 = work.device != "cpu" and torch.cuda.get_device_capability(work.device) >= (8, 0)
    seconds, losses = [], []
    for _ in range(work.epochs):
        started, of_steps = time.perf_counter(), []
        for batch in batches:
            with torch.autocast(torch.device(work.device).type, torch.bfloat16, enabled=in_bfloat16):
                loss = loss_of(batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            of_steps.append(loss.detach())
        losses.append(torch.stack(of_steps).mean().item())
        seconds.append(time.perf_counter() - started)
    return Epochs(seconds, losses, sum(each.numel() for each in model.parameters()))
