"""The helpers of `merlin.core` that scripts use. Frames are always those of pandas."""

import os
import shutil
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.request import urlretrieve

import psutil
import torch

from headrace.compat.names import complete
from headrace.errors import HeadraceError, install_hint

__all__ = [
    "HAS_GPU",
    "DataFrameType",
    "Transformable",
    "annotate",
    "cudf",
    "cupy",
    "device_mem_size",
    "download_file",
    "get_lib",
    "get_rmm_size",
    "make_df",
    "make_series",
    "pynvml_mem_size",
]

# Scripts test these to choose between cuDF and pandas.
HAS_GPU, cudf, cupy = False, None, None
DataFrameType = Transformable = Any


def get_lib() -> Any:
    try:
        return import_module("pandas")
    except ImportError as error:
        raise HeadraceError(f"Merlin's frames need pandas. {install_hint('pandas')}") from error


def make_df(_like_df: Any = None, device: object = None) -> Any:
    return get_lib().DataFrame(_like_df)


def make_series(_like_ser: Any = None, device: object = None) -> Any:
    return get_lib().Series(_like_ser)


def annotate(*arguments: object, **keywords: object) -> Any:
    """The decorator that names a range for NVIDIA's profiler. Here it leaves the function as it is."""
    return lambda function: function


def download_file(
    url: str, local_filename: str | os.PathLike[str], unzip_files: bool = True, redownload: bool = True
) -> None:
    """Fetch a file, which appears only when whole, and unpack it beside itself if it is a ZIP or a TAR."""
    file = Path(local_filename).absolute()
    file.parent.mkdir(parents=True, exist_ok=True)
    if redownload or not file.exists():
        Path(urlretrieve(url, file.with_name(f".{file.name}.unfinished"))[0]).replace(file)
    if unzip_files and file.suffix == ".zip":
        shutil.unpack_archive(file, file.parent)
    elif unzip_files and file.suffix == ".tgz":
        shutil.unpack_archive(file, file.parent, filter="data")


def device_mem_size(kind: str = "total", cpu: bool = False) -> int:
    """The "total" or "free" bytes of the current GPU, or of the host if `cpu` or if there is no GPU."""
    if cpu or not torch.cuda.is_available():
        memory = psutil.virtual_memory()
        return _chosen(kind, memory.available, memory.total)
    return _chosen(kind, *torch.cuda.mem_get_info())


def pynvml_mem_size(kind: str = "total", index: int = 0) -> int:
    if not torch.cuda.is_available():
        raise HeadraceError("pynvml_mem_size needs a GPU, and there is none. Use device_mem_size.")
    return _chosen(kind, *torch.cuda.mem_get_info(index))


def get_rmm_size(size: float) -> int:
    return int(size // 256) * 256


def _chosen(kind: str, free: int, total: int) -> int:
    if kind not in ("free", "total"):
        raise HeadraceError(f"The kind of memory is {kind!r}. Use 'free' or 'total'.")
    return free if kind == "free" else total


complete(__name__)
