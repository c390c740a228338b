import numpy as np
import pyarrow as pa
import pytest
import torch

from headrace.kernels import inflate
from headrace.kernels.decode import PADDING


def inflated(block, size, device):
    """The bytes, or None if the block is refused."""
    target = (len(block) + PADDING) // 16 * 16
    buffer = np.zeros(target + size + PADDING, np.uint8)
    buffer[: len(block)] = np.frombuffer(block, np.uint8)
    blocks = np.array([(0, len(block), target, size)], inflate.BLOCK)
    if device.type == "cpu":
        is_sound = inflate.inflate_on_host("snappy", buffer, blocks)
    else:
        assert inflate.has_nvcomp(device)
        on_device = torch.from_numpy(buffer).to(device)
        is_sound = not inflate.inflate_on_gpu("snappy", on_device, blocks).any()
        buffer = on_device.cpu().numpy()
    assert not buffer[target + size :].any()
    return buffer[target : target + size].tobytes() if is_sound else None


def by_pyarrow(block, size):
    try:
        return pa.decompress(block, size, "snappy", asbytes=True)
    except (OSError, pa.ArrowException):
        return None


def texts(random):
    words = [random.bytes(length) for length in (1, 2, 5, 8, 13, 17, 70, 300)]
    for count in (1, 3, 40, 3000):
        yield b"".join(words[index] for index in random.zipf(1.4, count) % len(words))
    yield random.bytes(70_000)
    yield b"ab" * 5000


def test_sound_and_damaged_snappy_is_judged_as_pyarrow_judges_it(device):
    random, refused = np.random.default_rng(0), 0
    for text in texts(random):
        block = pa.compress(text, "snappy", asbytes=True)
        assert inflated(block, len(text), device) == text
        for _ in range(100):
            damaged = bytearray(block)
            # The first three bytes may give the length, and pyarrow accepts one that is too short.
            damaged[random.integers(min(3, len(block) - 1), len(block))] = random.integers(256)
            expected = by_pyarrow(bytes(damaged), len(text))
            assert inflated(damaged, len(text), device) == expected
            refused += expected is None
    assert refused > 100


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        (b"\x06\x04ab\x0f\x02\x00\x00\x00", b"ababab"),  # a copy with a four-byte distance
        (b"\x06\xfc\x05\x00\x00\x00abcdef", b"abcdef"),  # a literal with a four-byte length
        (b"\x06\x04ab\x01\x03", None),  # a copy from before the start
        (b"\x06\x04ab\x01\x00", None),
        (b"\x06\xfc\xff\xff\xff\xffabcdef", None),
        (b"\x06\x14abcde", None),
        (b"\x06\x10abcde", None),
        (b"\x07\x14abcdef", None),
    ],
)
def test_rare_snappy_elements(device, block, expected):
    assert inflated(block, 6, device) == expected
