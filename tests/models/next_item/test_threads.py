"""Threads that share a model get the answers of one thread, and leave all as it was."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
import torch

import headrace as hr
from tests.models.next_item.sessions import schema_of

WAIT_SECONDS = 120


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("body", ["transformer", "gru"])
def test_a_call_that_ends_does_not_disturb_one_that_goes_on(device, body, training):
    torch.manual_seed(0)
    model = hr.models.NextItem(schema_of(), width=16, body=body, dropout=0.5).to(device).train(training)
    batch = hr.Batch({"item": torch.tensor([[3, 4, 5], [6, 7, 8]], device=device)})
    expected, had_cudnn = model.top_k(batch, 5), torch.backends.cuda.cudnn_sdp_enabled()

    inside, released = [Event(), Event()], [Event(), Event()]
    turns = iter(range(2))

    def pause(*_):
        turn = next(turns)
        inside[turn].set()
        assert released[turn].wait(WAIT_SECONDS)

    (model.body.layers[0] if body == "transformer" else model.body).register_forward_pre_hook(pause)
    with ThreadPoolExecutor(2) as pool:
        calls = []
        for entered in inside:
            calls.append(pool.submit(model.top_k, batch, 5))
            assert entered.wait(WAIT_SECONDS)
        answers = []
        for call, release in zip(calls, released, strict=True):
            release.set()
            answers.append(call.result())
    for answer in answers:
        torch.testing.assert_close(answer, expected)
    assert {module.training for module in model.modules()} == {training}
    assert torch.backends.cuda.cudnn_sdp_enabled() == had_cudnn
