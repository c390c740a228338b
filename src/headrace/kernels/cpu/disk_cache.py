"""The cache of compiled CPU kernels on disk, keyed on everything that goes into their machine code.

Numba keys its cache on a kernel's own file, although it compiles the kernel's helpers and constants into it.
pip leaves the cache behind on an upgrade, so a release that changed only a helper would run the old code.
"""

import hashlib
import inspect
import pickle
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.resources import files
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile


class KernelCache(FunctionCache):  # type: ignore[misc]
    """One kernel's machine code, in files whose names hold a digest of its sources and constants.

    The sources are this folder's, the kernel's module, and the modules of all the kernels that it calls.
    """

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        # Read at import: by the first call, an upgrade may have replaced the files under a running process.
        self._sources = _folder_digest() + _module_digest(function.__module__)
        self._digest = ""

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba loads before it compiles or saves. Only by then are all the kernel's globals defined.
        if not self._digest:
            parts = [self._sources, *_compiled_in(self._py_func, set())]
            self._digest = hashlib.sha256(b"".join(parts)).hexdigest()[:16]
            name = f"{self._impl.filename_base}.{self._digest}"
            self._cache_file = IndexDataCacheFile(self.cache_path, name, self._digest)
        return super().load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # A full disk costs the next process a compilation, and nothing else.
            super().save_overload(signature, compiled)
            kernel = self._impl.filename_base.rpartition("-")[0]
            for file in Path(self.cache_path).glob(f"{kernel}-*.nb[ic]"):
                if self._digest not in file.name:
                    file.unlink()


def _compiled_in(function: Any, seen: set[Any]) -> Iterator[bytes]:
    """The constants that `function` reads, and the sources and constants of the kernels that it calls."""
    seen.add(function)
    names = sorted(set(_names_in(function.__code__)))
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    values += function.__defaults__ or ()
    for module in [value for value in values if isinstance(value, ModuleType)]:
        if module.__name__.startswith("headrace."):
            values += [vars(module)[name] for name in names if name in vars(module)]
    for value in values:
        if helper := getattr(value, "py_func", None):
            if helper not in seen:
                yield _module_digest(helper.__module__)
                yield from _compiled_in(helper, seen)
        elif not isinstance(value, ModuleType):
            yield pickle.dumps(getattr(value, "_fields", None) if callable(value) else value, protocol=5)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


@cache
def _folder_digest() -> bytes:
    sources = sorted((file for file in files(__package__).iterdir() if file.name.endswith(".py")), key=str)
    return hashlib.sha256(b"".join(file.read_bytes() for file in sources)).digest()


@cache
def _module_digest(name: str) -> bytes:
    return hashlib.sha256(inspect.getsource(sys.modules[name]).encode()).digest()
