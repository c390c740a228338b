"""Compiles the `.cu` files beside this one with NVRTC, and keeps the binaries on disk.

The cache is keyed on the text that is compiled. So no source has an `#include`, and what they share is put in
front of each.
"""

import hashlib
import os
import uuid
from collections.abc import Sequence
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch

from headrace.runtime.device import cuda_extra
from headrace.runtime.forking import ForkSafeLock

_OPTIONS = ("--std=c++17", "--ftz=true")
_DIGEST_BYTES = hashlib.sha256().digest_size

_compiling = ForkSafeLock()


def source_of(name: str) -> str:
    """The text that is compiled for `name`.cu."""
    folder = files(__package__)
    return (folder / "prelude.cuh").read_text() + (folder / f"{name}.cu").read_text()


def binary_of(name: str, capability: tuple[int, int], macros: Sequence[str] = ()) -> bytes:
    """`name`.cu for a GPU of that compute capability. Each of the `macros` is written as "NAME=value"."""
    source, options = source_of(name), [*_OPTIONS, *(f"-D{each}" for each in macros)]
    key = hashlib.sha256(repr((source, options, capability, torch.version.cuda)).encode()).hexdigest()[:32]
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    file = Path(home, "headrace", f"{name}-{key}.bin")
    with _compiling:
        with suppress(OSError):
            saved = file.read_bytes()
            if hashlib.sha256(saved[_DIGEST_BYTES:]).digest() == saved[:_DIGEST_BYTES]:
                return saved[_DIGEST_BYTES:]
        binary = _compiled(source, options, 10 * capability[0] + capability[1])
        with suppress(OSError):  # Without a folder to write to, each process compiles for itself.
            file.parent.mkdir(parents=True, exist_ok=True)
            (unfinished := file.with_name(uuid.uuid4().hex)).write_bytes(
                hashlib.sha256(binary).digest() + binary
            )
            unfinished.replace(file)
    return binary


def _compiled(source: str, options: Sequence[str], architecture: int) -> bytes:
    """Machine code, or for a GPU that is newer than NVRTC, PTX for the driver to finish."""
    (known,) = _nvrtc("GetSupportedArchs")
    is_known = architecture <= max(known)
    kind, target = ("CUBIN", f"sm_{architecture}") if is_known else ("PTX", f"compute_{max(known)}")
    (program,) = _nvrtc("CreateProgram", source.encode(), b"kernels.cu", 0, [], [])
    try:
        flags = [each.encode() for each in (*options, f"--gpu-architecture={target}")]
        _nvrtc("CompileProgram", program, len(flags), flags)
        return _output(program, kind)
    except RuntimeError as error:
        error.add_note(_output(program, "ProgramLog").decode())
        raise
    finally:
        _nvrtc("DestroyProgram", program)


def _output(program: Any, kind: str) -> bytes:
    output = bytearray(*_nvrtc(f"Get{kind}Size", program))
    _nvrtc(f"Get{kind}", program, output)
    return bytes(output)


def _nvrtc(function: str, *arguments: object) -> list[Any]:
    nvrtc = cuda_extra("cuda.bindings.nvrtc")
    status, *results = getattr(nvrtc, f"nvrtc{function}")(*arguments)
    if status:
        raise RuntimeError(f"nvrtc{function} failed with {status.name}")
    return list(results)
