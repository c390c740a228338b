"""Columns of tensors, the same on every device, and their conversion to and from Arrow."""

from headrace.table.column import Coded, Column, Flat, Lists, Numbers, Opaque, Strings
from headrace.table.table import Table

__all__ = ["Coded", "Column", "Flat", "Lists", "Numbers", "Opaque", "Strings", "Table"]
