"""Merlin's interfaces over Headrace. A script moves over by putting `headrace.compat.` before its imports."""
