"""Runs of digits in text, for compiled code."""

from headrace.kernels.cpu.fields import ZERO
from headrace.kernels.cpu.primitives import Bytes, compiled, load8


@compiled
def after_digits(text: Bytes, at: int, stop: int) -> int:
    while at < stop and ZERO <= load8(text, at) <= ZERO + 9:
        at += 1
    return at


@compiled
def number_at(text: Bytes, start: int, digits: int) -> int:
    """The value of so many digits, or -1 if there is anything else among them."""
    value = 0
    for at in range(start, start + digits):
        digit = load8(text, at) - ZERO
        if not 0 <= digit <= 9:
            return -1
        value = value * 10 + digit
    return value
