"""A server's settings, and the rule for which addresses it may listen on."""

import ipaddress
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from headrace.errors import HeadraceError

if TYPE_CHECKING:
    from headrace.io.remote import AnyPath

API_KEY_VARIABLE = "HEADRACE_API_KEY"


@dataclass(frozen=True)
class ServerSettings:
    """The arguments of `headrace serve`, which every worker process gets. Unsafe ones are refused."""

    folder: str = field(repr=False)
    host: str = "127.0.0.1"
    port: int = 8000
    workers: int = 1
    device: str | None = None
    history: str | None = field(default=None, repr=False)
    state: str | None = field(default=None, repr=False)
    state_size: str = "2GB"
    index_recall: float | None = None
    name: str | None = None
    max_queue: int = 1024
    allow_imports: bool = False
    allow_unauthenticated: bool = False
    api_key: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not (is_loopback(self.host) or self.api_key or self.allow_unauthenticated):
            raise HeadraceError(
                f"--host {self.host} would let other machines read and change the model's state. Set a key "
                f"in the environment variable {API_KEY_VARIABLE}, or pass --allow-unauthenticated if "
                "something in front of the server checks its callers."
            )
        if self.api_key and not (self.api_key.isascii() and self.api_key.isprintable()):
            raise HeadraceError(f"{API_KEY_VARIABLE} must be printable ASCII, since it travels in a header.")
        if not self.model_name or "/" in self.model_name:
            raise HeadraceError(f"The model's name, {self.model_name!r}, is no part of a URL. Give a --name.")

    @property
    def path(self) -> "AnyPath":
        """Links are not followed, since a deployment may point one at each new model."""
        from headrace.io.remote import as_path  # It imports PyTorch, which `--help` does without.

        path = as_path(self.folder, None)
        return Path(os.path.normpath(path.absolute())) if isinstance(path, Path) else path

    @property
    def model_name(self) -> str:
        return self.path.name if self.name is None else self.name

    @property
    def state_location(self) -> str:
        """By default beside the model or, if that is on a store, in the working directory."""
        return self.state or f"{self.path if isinstance(self.path, Path) else self.path.name}.state"


def is_loopback(host: str) -> bool:
    """No name is looked up, since what a name stands for can change.

    >>> [is_loopback(host) for host in ("127.0.0.1", "::1", "localhost", "0.0.0.0", "")]
    [True, True, True, False, False]
    """
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
