"""The store of posted events and items: embedded on disk, or in Redis."""

from pathlib import Path

from headrace.errors import HeadraceError
from headrace.runtime.memory import parse_size
from headrace.serving.settings import ServerSettings
from headrace.serving.state.embedded import EmbeddedStore
from headrace.serving.state.store import StateStore


def open_store(settings: ServerSettings) -> StateStore:
    """The store that the settings name. It is made if it does not exist."""
    location, size = settings.state_location, parse_size("--state-size", settings.state_size)
    scheme, is_url, _ = location.partition("://")
    if scheme in ("redis", "rediss") and is_url:
        from headrace.serving.state.in_redis import RedisStore

        return RedisStore(location, size)
    if is_url:
        raise HeadraceError(f"--state takes a folder or a redis:// or rediss:// URL, and not {scheme}://.")
    folder = Path(location).expanduser()
    if isinstance(model := settings.path, Path) and folder.resolve().is_relative_to(model.resolve()):
        raise HeadraceError(
            f"--state {location} is inside the model's folder, which each new model replaces. Name a folder "
            "outside it."
        )
    return EmbeddedStore(folder, size)
