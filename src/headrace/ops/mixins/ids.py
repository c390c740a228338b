"""The mixins by which a plan tells its id columns from its quantities.

An id must arrive in the type that was fitted, whereas 2.5 is a fine value for a quantity fitted on integers.
"""

from typing import ClassVar

from headrace.ops.base import Op, Unit


class ReadsIds(Op):
    """An op that looks values up, groups by them or hashes them."""

    hashes_stored_bits: ClassVar[bool] = False
    """Whether equal numbers of different kinds, such as 5 and 5.0, give different results."""

    def id_columns(self) -> Unit:
        """The inputs of one unit that are ids or keys."""
        return self.binding.columns


class KeepsIds(Op):
    """An op that changes only nulls, so that an id passes through it to the output of the same name."""
