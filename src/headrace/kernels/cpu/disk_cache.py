"""The cache of compiled CPU kernels on disk, keyed on everything that goes into their machine code.

Numba keys its cache on a kernel's own file, although it compiles the kernel's helpers and constants into it.
pip leaves the cache behind on an upgrade, so a release that changed only a helper would run the old code.
"""

import fcntl
import hashlib
import inspect
import pickle
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib.resources import files
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys


class KernelCache(FunctionCache):  # type: ignore[misc]
    """One kernel's machine code, in files whose names hold a digest of its sources and constants.

    The sources are this folder's, the kernel's module, and the modules of all the kernels that it calls.
    """

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        # Read at import: by the first call, an upgrade may have replaced the files under a running process.
        self._sources = _folder_digest() + _module_digest(function.__module__)
        self._digest, self._kernel = "", self._impl.filename_base.rpartition("-")[0]

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Around a compilation, so that other processes wait for its result and do not repeat it.

        A kernel is locked before those that it calls, so no two processes can wait for each other.
        """
        with global_compiler_lock, ExitStack() as held:
            with suppress(OSError):  # Without a lock, each process compiles for itself.
                lock = held.enter_context(Path(self.cache_path, f"{self._kernel}.lock").open("a"))
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def load_overload(self, signature: Any, context: Any) -> Any:
        self._name_files()
        # Numba's own method first imports its whole compiler and SciPy, which machine code does not need.
        rtsys.initialize(context)
        return self._load_overload(signature, context)

    def is_empty(self) -> bool:
        self._name_files()
        return not Path(self._cache_file._index_path).exists()

    def _name_files(self) -> None:
        """Not at import, when some of the kernel's globals are yet to be defined."""
        if not self._digest:
            parts = [self._sources, *_compiled_in(self._py_func, set())]
            self._digest = hashlib.sha256(b"".join(parts)).hexdigest()[:16]
            name = f"{self._impl.filename_base}.{self._digest}"
            self._cache_file = IndexDataCacheFile(self.cache_path, name, self._digest)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # A full disk costs the next process a compilation, and nothing else.
            super().save_overload(signature, compiled)
            for file in Path(self.cache_path).glob(f"{self._kernel}-*.nb[ic]"):
                if self._digest not in file.name:
                    file.unlink()


def is_uncached(kernel: Any) -> bool:
    """Whether a kernel has a cache on disk, with nothing in it yet."""
    return isinstance(own := getattr(kernel, "_cache", None), KernelCache) and own.is_empty()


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
