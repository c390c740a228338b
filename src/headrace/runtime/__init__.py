"""Devices, memory budgets, threads, ranks and progress: the explicit context of all work."""
