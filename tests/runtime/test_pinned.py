import pytest
import torch

from headrace.kernels.buffers import download, send, staging
from headrace.runtime import pinned

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda:0")


def test_a_block_is_lent_again_only_when_every_view_of_it_has_gone():
    first = staging(pinned.MIN_BYTES + 1, GPU)
    address, view = first.data_ptr(), first.numpy()[5:]
    assert first.is_pinned()
    del first
    second = staging(2 * pinned.MIN_BYTES, GPU)
    assert second.data_ptr() != address
    del view
    assert staging(2 * pinned.MIN_BYTES, GPU).data_ptr() == address


@pytest.mark.parametrize("count", [100, 4 * pinned.MIN_BYTES])
def test_a_buffer_may_be_dropped_while_its_stream_is_busy(count):
    targets = [torch.empty(count, dtype=torch.uint8, device=GPU) for _ in range(3)]
    for value, target in enumerate(targets):
        torch.cuda._sleep(20_000_000)
        send(staging(count, GPU).fill_(value), target)
    assert [target.unique().tolist() for target in targets] == [[0], [1], [2]]


def test_releasing_leaves_the_blocks_that_are_in_use():
    numbers = torch.arange(pinned.MIN_BYTES, device=GPU).view(2, -1)
    kept = download(numbers)
    download(numbers + 1)
    assert any(pinned._free.values())
    pinned.release_free_blocks(GPU)
    assert not any(pinned._free.values())
    assert (kept == numbers.cpu().numpy()).all()
    assert (download(numbers + 1) == kept + 1).all()
