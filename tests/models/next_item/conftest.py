import pytest
import torch


@pytest.fixture(autouse=True)
def exact_recurrence():
    """By default cuDNN rounds a GRU's products to TF32, differently for each shape."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
