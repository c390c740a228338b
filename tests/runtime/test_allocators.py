"""Huge pages are off only while work under a small budget lasts."""

import gc
from pathlib import Path

import pytest

from headrace.runtime.allocators import LeanAllocators
from headrace.runtime.memory import Budget


def has_huge_pages():
    return "THP_enabled:\t1" in Path("/proc/self/status").read_text()


def test_huge_pages_come_back_with_the_last_small_budget():
    gc.collect()
    if not has_huge_pages():
        pytest.skip("This process has no huge pages")
    roomy = LeanAllocators.under(Budget(10**9, 10**9))
    assert has_huge_pages()
    first, second = (LeanAllocators.under(Budget(10**7, 10**7)) for _ in range(2))
    del first, roomy
    assert not has_huge_pages()
    del second
    assert has_huge_pages()
