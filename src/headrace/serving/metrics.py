"""The server's Prometheus metrics. No label ever holds a caller's text."""

import os
from collections.abc import Callable, Iterator
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.core import InfoMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class ServerMetrics:
    """With several workers, each counts in a file of the folder FOLDER_VARIABLE, and a scrape sums them."""

    def __init__(self, model_id: Callable[[], str]) -> None:
        self._registry = CollectorRegistry()
        self._registry.register(_ModelInfo(model_id))
        is_shared = FOLDER_VARIABLE in os.environ
        own = None if is_shared else self._registry
        (MultiProcessCollector if is_shared else ProcessCollector)(registry=self._registry)
        requests = Counter("headrace_requests", "Requests answered.", ["route", "status"], registry=own)
        seconds = Histogram(
            "headrace_request_seconds",
            "From the headers to the reply.",
            ["route"],
            registry=own,
            buckets=_SECONDS,
        )
        self._requests, self._seconds = cache(requests.labels), cache(seconds.labels)
        self.batch_requests = Histogram(
            "headrace_batch_requests", "Requests in a batch.", registry=own, buckets=[2**n for n in range(9)]
        )
        self.stored_rows = Counter("headrace_stored_rows", "Rows acknowledged.", ["kind"], registry=own)
        self.reloads = Counter("headrace_reloads", "Attempts to load a new model.", ["result"], registry=own)
        for result in ("loaded", "failed"):
            self.reloads.labels(result)

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._requests(route, int(status)).inc()
        self._seconds(route).observe(seconds)

    def exposition(self) -> bytes:
        return generate_latest(self._registry)


class _ModelInfo(Collector):
    def __init__(self, model_id: Callable[[], str]) -> None:
        self._model_id = model_id

    def collect(self) -> Iterator[Metric]:
        yield InfoMetricFamily("headrace_model", "The model of the worker scraped.", {"id": self._model_id()})
