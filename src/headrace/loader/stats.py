"""What a loader has measured."""

from dataclasses import dataclass


@dataclass
class LoaderStats:
    """A loader's throughput, waiting time and memory, over all its passes so far.

    `seconds` runs from the start of a pass to its latest batch, the loop's own work included, and
    `waiting_seconds` is the part that the loop spent blocked on data. The peaks are the whole process's,
    sampled as each window arrives: resident memory on the host, and PyTorch's allocations on a GPU.
    """

    rows: int = 0
    batches: int = 0
    seconds: float = 0.0
    waiting_seconds: float = 0.0
    peak_host_bytes: int = 0
    peak_device_bytes: int = 0

    @property
    def rows_per_second(self) -> float:
        return self.rows / self.seconds if self.seconds else 0.0

    @property
    def waiting_share(self) -> float:
        return self.waiting_seconds / self.seconds if self.seconds else 0.0
