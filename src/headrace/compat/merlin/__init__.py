"""The `merlin` package of merlin-core and of the Merlin dataloader."""

from headrace.compat.merlin import core, dag, dataloader, io, schema
from headrace.compat.merlin.dataloader import Loader
from headrace.compat.names import complete

__all__ = ["Loader", "core", "dag", "dataloader", "io", "schema"]

complete(__name__)
