"""What is timed. Each run starts from a new model, and opens its files again."""

import math
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch

import headrace as hr
from benchmarks.criteo_shaped import CATEGORICAL, CONTINUOUS, LABEL, Logs
from benchmarks.measure import Measurement, Runs, measure, measure_process
from benchmarks.outputs import bytes_in, read_output
from benchmarks.ranking import plain
from benchmarks.report import HEADRACE, Result
from headrace.tasks.ranking import Probabilities

TRAIN, PREDICT, RESIDENT = "train", "predict", "resident"
PEERS = {"plain": plain.PlainDLRM, "tuned": plain.TunedDLRM}


@dataclass(frozen=True)
class Setting:
    """`features` is the folder of the `logs` as a workflow transformed them, and `schema` is theirs."""

    logs: Logs
    schema: hr.Schema
    features: Path
    sizes: plain.Sizes
    batch_size: int
    device: str

    def dataset(self) -> hr.Dataset:
        return hr.Dataset(self.features, device=self.device)

    def model(self) -> hr.models.DLRM:
        torch.manual_seed(0)
        model = hr.models.DLRM(self.schema, **asdict(self.sizes), table_device=self.device)
        return model.to(self.device)


class Renewed:
    """Holds what `make` made last, and never two at once."""

    def __init__(self, make: Callable[[], torch.nn.Module]) -> None:
        self._make, self.model = make, None

    def renew(self) -> None:
        self.model = None
        self.model = self._make()
        if (device := next(self.model.parameters()).device).type == "cuda":
            torch.cuda.synchronize(device)


def train(engine: str, setting: Setting, runs: Runs) -> list[Result]:
    """In a process of its own. A peer's whole process also reads its batches, with Headrace's loader."""
    timed, result = measure_process(_train_here, engine, setting, runs)
    return [replace(result, measurement=timed)]


def _train_here(engine: str, setting: Setting, runs: Runs) -> tuple[Measurement, Result]:
    way = train_from_files if engine == HEADRACE else partial(train_on_resident_batches, engine)
    result = way(setting, runs)
    return result.measurement, result


def train_from_files(setting: Setting, runs: Runs) -> Result:
    held, outcomes = Renewed(setting.model), []

    def fit() -> None:
        trainer = hr.Trainer(held.model, epochs=1, batch_size=setting.batch_size, device=setting.device)
        outcomes.append((trainer.fit(setting.dataset())["logloss"], trainer.timings))

    timed = measure(fit, runs, device=setting.device, reset=held.renew)
    loss, timings = outcomes[-1]
    if timings.rows != setting.dataset().num_rows:
        return Result(TRAIN, HEADRACE, timed, f"WRONG: it trained on {timings.rows:,} rows", failed=True)
    waiting = median(each.waiting for _, each in outcomes[1:]) / timed.seconds
    return Result(TRAIN, HEADRACE, timed, f"from files, {waiting:.1%} waiting for data, log loss {loss:.4f}")


def train_on_resident_batches(peer: str, setting: Setting, runs: Runs) -> Result:
    with hr.Loader(setting.dataset(), setting.batch_size) as loader:
        batches = [
            (batch.stack(CONTINUOUS).contiguous(), batch.stack(CATEGORICAL).long(), batch[LABEL].float())
            for batch in loader
        ]
    cardinalities = [setting.schema[name].cardinality for name in CATEGORICAL]

    def make() -> torch.nn.Module:
        torch.manual_seed(0)
        with torch.device(setting.device):
            return PEERS[peer](len(CONTINUOUS), cardinalities, setting.sizes)

    held, losses = Renewed(make), []
    timed = measure(
        lambda: losses.append(plain.train(held.model, batches)), runs, device=setting.device, reset=held.renew
    )
    note = f"resident batches, log loss {losses[-1]:.4f}"
    return Result(TRAIN, peer, timed, note, failed=not math.isfinite(losses[-1]))


def predict(workflow: hr.Workflow, setting: Setting, runs: Runs) -> list[Result]:
    """From raw files to Parquet, and the same model alone on batches that are ready."""
    model, out = setting.model().eval(), setting.features.with_name("scores")

    def from_raw_files() -> None:
        raw = hr.Dataset(setting.logs.files, device=setting.device)
        hr.Recommender(workflow, model).predict_to_parquet(raw, out)

    reset = partial(shutil.rmtree, out, ignore_errors=True)
    from_files = measure(from_raw_files, runs, device=setting.device, reset=reset)

    features, scores = setting.dataset(), []
    with hr.Loader(features, Probabilities(model, model.schema).batch_rows(features.device, None)) as loader:
        batches = list(loader)

    @torch.no_grad()
    def on_resident_batches() -> None:
        scores.extend(model(batch).sigmoid() for batch in batches)

    resident = measure(on_resident_batches, runs, device=setting.device, reset=scores.clear)
    written, expected = read_output(out)["score"].to_numpy(), torch.cat(scores).cpu().numpy()
    agrees = len(written) == len(expected) and np.allclose(written, expected, rtol=1e-5, atol=1e-6)
    note = "raw files to Parquet, the same scores" if agrees else "WRONG: the scores differ"
    return [
        Result(PREDICT, HEADRACE, from_files, note, failed=not agrees, bytes_written=bytes_in(out)),
        Result(PREDICT, RESIDENT, resident, "the model alone, on resident batches"),
    ]
