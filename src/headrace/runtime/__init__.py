"""The context of all work in one process: devices, memory budgets, threads, scratch folders and progress."""
