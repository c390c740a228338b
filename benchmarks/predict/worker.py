"""One version of Headrace in a process of its own. It answers each line of JSON with another."""

import json
import sys
import time
import warnings
from functools import cache
from pathlib import Path

import pyarrow as pa
import torch

import headrace as hr
from benchmarks.predict import cases


class Worker:
    def __init__(self, data: str, items: int, width: int, device: str, threads: int) -> None:
        self._data, self._items, self._width, self._device = Path(data), items, width, device
        torch.set_num_threads(threads)
        self._requests = cache(self._requests)

    def load(self, case: str, folder: str) -> None:
        if not Path(folder).exists():
            if case == "catalogue":
                cases.make_catalogue(self._items, self._width, Path(folder))
            else:
                cases.train(case, self._data, Path(folder))
        self._case, self._recommender = case, hr.Recommender.load(folder, device=self._device)

    def index(self, recall: float) -> dict[str, float]:
        start = time.perf_counter()
        self._indexed = self._recommender.with_index(recall=recall)
        return {"seconds": time.perf_counter() - start, "recall": self._indexed.index.recall}

    def time(self, way: str, size: int, count: int, first: int, stop: int) -> dict[str, list]:
        """The seconds and the answers of the requests from `first` to before `stop`."""
        requests, seconds, answers = self._requests(self._case, size, count)[first:stop], [], []
        recommender = self._indexed if way == "index" else self._recommender
        if way == "python":
            requests = [each.to_pylist() for each in requests]
        elif way.endswith("pandas"):
            requests = [each.to_pandas() for each in requests]
        elif way == "plain":
            vectors = recommender.model.items.ids.weight.detach()
            requests = [torch.randn(size, self._width, device=self._device) for _ in requests]
        for request in [
            requests[-1],
            *requests,
        ]:  # After the others' turns, the first call finds cold caches.
            start = time.perf_counter()
            if way == "plain":
                answer = {"items": (request @ vectors.T).topk(10).indices.tolist()}
            else:
                answer = recommender.predict(request)
                answer = answer.to_pydict() if way == "python" else answer
            seconds.append(time.perf_counter() - start)
            answers.append(answer if isinstance(answer, dict) else pa.table(answer).to_pydict())
        return {"seconds": seconds[1:], "answers": answers[1:]}

    def _requests(self, case: str, size: int, count: int) -> list:
        return cases.requests_of(case, self._data, self._items, size, count)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    worker = Worker(*json.loads(sys.argv[1]))
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(worker, method)(*arguments)), flush=True)
