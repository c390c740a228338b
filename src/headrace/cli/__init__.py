"""The command line: argument parsing and printing only.

Commands import the library when they run, so that `headrace --help` answers without PyTorch.
"""

from headrace.cli.app import main

__all__ = ["main"]
