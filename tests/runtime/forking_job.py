"""Uses Headrace, forks, and uses it in the child. It prints what each child did, as JSON."""

import faulthandler
import json
import multiprocessing
import sys
import threading

import numpy as np
import pyarrow as pa
import torch
from numba.core.compiler_lock import global_compiler_lock

import headrace as hr
from headrace import ops
from headrace.runtime import threads
from headrace.runtime.device import CPU
from headrace.runtime.prepared import Prepared

ROWS, DEVICE = 2000, sys.argv[1]
outcomes = {}


def in_child(name, work, expected):
    def run():
        faulthandler.dump_traceback_later(200, exit=True)
        try:
            sender.send("same" if np.allclose(work(), expected, atol=1e-5) else "different")
        except hr.HeadraceError as error:
            sender.send(str(error))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    child.join()
    outcomes[name] = receiver.recv() if child.exitcode == 0 else f"exit code {child.exitcode}"


def fit():
    features = (["item"] >> ops.Categorify()) + (["price"] >> ops.Normalize())
    workflow = hr.Workflow(features + (["click"] >> ops.AddTags(["target"])))
    train = workflow.fit_transform(hr.Dataset(table, device=DEVICE))
    torch.manual_seed(0)
    model = hr.models.DLRM(train.schema)
    hr.Trainer(model, epochs=1, batch_size=1000, device=DEVICE).fit(train)
    return hr.Recommender(workflow, model)


def ids(batches):
    return [row for batch in batches for row in batch["row"].tolist()]


def loader():
    return hr.Loader(hr.Dataset(table, device=DEVICE), 50, shuffle=True, shuffle_window=200)


class Scores(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, _):
        return np.array(recommender.predict(table))


torch.set_num_threads(2)
rows = np.arange(ROWS)
table = pa.table({"row": rows, "item": rows % 50, "price": rows / 10, "click": rows % 2})
recommender = fit()
scores = np.array(recommender.predict(table))
torch.ones(1 << 20).sum()  # OpenMP has workers now, however small the model is.
in_child("predict", lambda: np.array(recommender.predict(table)), scores)
in_child("fit", lambda: np.array(fit().predict(table)), scores)

order, batches = ids(loader()), iter(loader())
first = ids([next(batches)])
in_child("rest of a pass", lambda: first + ids(batches), order)
in_child("new pass", lambda: ids(loader()), order)
assert first + ids(batches) == order
assert np.array_equal(recommender.predict(table), scores)

if DEVICE == "cpu":
    in_child("all threads", lambda: [torch.ones(1 << 20).sum(), torch.get_num_threads()], [1 << 20, 2])
    (from_worker,) = torch.utils.data.DataLoader(
        Scores(), None, num_workers=1, multiprocessing_context="fork"
    )
    assert np.allclose(from_worker, scores, atol=1e-5)

    def build_slowly():
        building.set()
        forked.wait()

    prepared, building, forked = Prepared(), threading.Event(), threading.Event()
    threads._MAX_SECONDS_BEFORE_FORK = 0
    with threads.ThreadPool(CPU) as pool:
        task = pool.submit(lambda _: prepared.get("seven", CPU, build_slowly), None)
        building.wait()
        in_child("held lock", lambda: prepared.get("seven", CPU, lambda: 7), 7)
        in_child("stuck task", task.result, 0)
        forked.set()

    def compile_in_a_thread():
        with threads.ThreadPool(CPU) as pool:
            return pool.submit(global_compiler_lock(abs), -7).result()

    in_child("compiler", compile_in_a_thread, 7)

print(json.dumps(outcomes))
