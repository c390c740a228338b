"""Dividing items of unequal size into groups of about equal size."""

from collections.abc import Mapping


def balanced(sizes: Mapping[int, int], count: int) -> dict[int, int]:
    """A group for each item, largest first. Each goes to the group that is smallest so far."""
    loads, groups = [0] * count, {}
    for number in sorted(sizes, key=sizes.__getitem__, reverse=True):
        groups[number] = loads.index(min(loads))
        loads[groups[number]] += sizes[number]
    return groups
