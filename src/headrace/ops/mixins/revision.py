"""The mixin of ops whose rule has been corrected since a release."""

import copy
from typing import Self

from headrace.errors import HeadraceError
from headrace.ops.base import Op


class Revised(Op):
    """An op with numbered revisions of its rule. A model depends on the one that its workflow had.

    So the revision is saved beside the op's arguments, and an op that was saved without one has revision 1.
    """

    revision: int
    """The class sets it to the latest."""

    def at_revision(self, revision: int) -> Self:
        """A copy of the op that follows that revision's rule."""
        if revision not in range(1, type(self).revision + 1):
            raise HeadraceError(
                f"The workflow uses revision {revision!r} of {type(self).__name__}, which is unknown here. "
                "Upgrade Headrace."
            )
        op = copy.copy(self)
        op._settle("revision", revision)
        return op
