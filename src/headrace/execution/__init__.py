"""Running work over the rows of a source, within a memory budget. Start with `executor.py`."""
