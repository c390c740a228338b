"""The packed transformer against a plain one, and what lets its step be captured as a CUDA graph."""

import pyarrow as pa
import pytest
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.nn.functional import cross_entropy, normalize, silu
from torch.nn.utils.rnn import pad_sequence

from headrace.loader import Batch, Ragged
from headrace.models import BinaryHead, NextItemHead
from headrace.schema import ColumnSchema
from tests.models.next_item.sessions import (
    IDS,
    Operations,
    all_scores,
    assert_close,
    batch_of,
    every_objective,
    new_model,
    ragged,
    random_lists,
    schema_of,
    stirred_model,
)


def padded(lists):
    return pad_sequence([torch.tensor(each) for each in lists], batch_first=True)


def plain_logits(model, ids, is_hidden=None):
    """[rows, length, items] from ids padded on the right, with no packing and no fused kernel."""
    body, table, width = model.body, model.items.ids.weight, model.config.width
    places = torch.arange(ids.shape[1])
    distances = places[:, None] - places
    states = table[ids]
    if is_hidden is None:
        visible = (distances >= 0) & (distances < model.config.max_length)
    else:
        visible = (ids != 0)[:, None, None]
        from_end = ((ids != 0).sum(1, keepdim=True) - 1 - places).clamp(min=0)
        states = (
            torch.where(is_hidden[..., None], model.inputs.mask, states) + body.positions.weight[from_end]
        )
    inputs = states = states * width**0.5
    for lag in (1, 2, 3):
        states = states + body.shift.shares[-lag] * inputs.roll(lag, 1) * (places >= lag)[:, None]
    penalties = torch.tensor([0.5, 0.125])[:, None, None] * distances.abs()
    for layer in body.layers:
        queries, keys, values = layer.attention.inputs(states).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        weights = (queries @ keys.mT / (width / 2) ** 0.5 - penalties).where(visible, -torch.inf).softmax(3)
        mixed = layer.attention.output((weights @ values).transpose(1, 2).flatten(2))
        states = layer.attention_norm(states + mixed)
        gates, values = layer.feed_forward.inputs(states).chunk(2, dim=2)
        states = layer.feed_forward_norm(states + layer.feed_forward.output(silu(gates) * values))
    return normalize(states, dim=2) @ normalize(table[3:]).T / 0.1


def assert_same_loss_and_gradients(model, lists, reference, logits, targets):
    expected = cross_entropy(logits, targets - 3, reduction="sum", label_smoothing=0.2)
    batch = batch_of(lists, model.popularity.device, slack=5)
    (loss,) = model.losses(batch)
    assert model.target_counts(batch).tolist() == [len(targets)]
    assert_close(loss, expected)
    gradients = torch.autograd.grad(loss / len(targets), list(model.parameters()))
    assert_close(gradients, torch.autograd.grad(expected / len(targets), list(reference.parameters())))


@pytest.mark.parametrize("max_length", [6, 16, 17])
def test_causal_training_equals_a_padded_reference_on_every_event(device, max_length):
    model, reference = (stirred_model(each, max_length=max_length, layers=2) for each in (device, "cpu"))
    lists = [*random_lists([5, 1, 40, 2, 17, 16, 9]), [4, 2, 5, 1]]
    ids = padded(lists)
    counts = ids[:, 1:] >= 3
    logits = plain_logits(reference, ids)[:, :-1]
    assert_same_loss_and_gradients(model, lists, reference, logits[counts], ids[:, 1:][counts])

    latest = [each[-max_length:] for each in lists]
    expected = plain_logits(reference, padded(latest))[range(8), [len(each) - 1 for each in latest]]
    assert_close(all_scores(model, batch_of(lists, device))[:, 3:], expected)


def test_masked_training_equals_a_padded_reference(device):
    arguments = {"max_length": 16, "layers": 2, "objective": "masked", "mask_probability": 0.25}
    model, reference = stirred_model(device, **arguments), stirred_model(**arguments)
    lengths, hidden = torch.tensor([[4, 16, 1, 12, 16, 8], [1, 4, 1, 3, 4, 2]])
    lists = random_lists(lengths.tolist())
    ids = padded(lists)
    is_hidden = (torch.arange(16) >= (lengths - hidden)[:, None]) & (ids != 0)
    logits = plain_logits(reference, ids, is_hidden)
    assert_same_loss_and_gradients(model, lists, reference, logits[is_hidden], ids[is_hidden])


def test_the_layers_are_given_the_events_and_no_padding():
    model, sizes = new_model(max_length=50), []
    model.body.layers[0].register_forward_hook(lambda layer, inputs, output: sizes.append(len(output)))
    model.losses(batch_of(random_lists([9] * 63 + [73])))
    assert sizes == [640]


def with_everything(device, objective, softmax):
    schema = schema_of(
        ColumnSchema("brand", IDS, {"categorical"}, 20),
        ColumnSchema("price", pa.list_(pa.float32()), {"continuous"}),
        ColumnSchema("likes", IDS, {"categorical", "context"}, 20),
        ColumnSchema("bought", pa.float32()),
    )
    options = {"repeats": 4, "popularity_prior": 0.5, "cold_start": True} if "options" in softmax else {}
    heads = [NextItemHead(softmax=softmax.split()[0], samples=8, **options), BinaryHead("bought")]
    return new_model(device, schema, objective=objective, heads=heads, dropout=0.5)


def batch_with_everything(lengths, device):
    lists, slack = random_lists(lengths), 32 - sum(lengths)
    columns = {name: ragged(lists, slack=slack) for name in ("item", "brand", "likes")}
    columns |= {"price": ragged(lists, slack=slack, dtype=torch.float32), "bought": torch.ones(len(lists))}
    return Batch(columns).to(device)


def tensors_of(batch):
    parts = [(each.values, each.offsets) if isinstance(each, Ragged) else (each,) for each in batch.values()]
    return [tensor for part in parts for tensor in part]


@every_objective
@pytest.mark.parametrize("softmax", ["full", "sampled", "full with options", "sampled with options"])
def test_a_step_reads_no_value_on_the_host(objective, softmax):
    """Fake tensors have no values, so a wait or a shape that depends on them raises."""
    model, batch = with_everything("cpu", objective, softmax), batch_with_everything([3, 9, 1], "cpu")
    assert model.is_capturable
    with FakeTensorMode(allow_non_fake_inputs=True):
        with Operations() as operations:
            with torch.autocast("cpu", torch.bfloat16):
                losses = model.losses(batch) / model.target_counts(batch)
            torch.autograd.grad(losses.sum(), list(model.parameters()))
        with pytest.raises(DataDependentOutputException):
            bool(batch["item"].offsets[-1] > 0)
    assert "addmm" in operations.names
    assert "lift_fresh" not in operations.names, (
        "A tensor made from Python's numbers is a copy from the host."
    )


@pytest.mark.gpu
@every_objective
@pytest.mark.parametrize("softmax", ["full", "sampled", "full with options", "sampled with options"])
@pytest.mark.parametrize("training", [False, True])
def test_a_captured_step_can_be_replayed_on_another_batch(objective, softmax, training):
    model = with_everything("cuda", objective, softmax).train(training)
    slot, other = (batch_with_everything(lengths, "cuda") for lengths in ([3, 9, 1], [20, 0, 7]))

    def step(batch):
        with torch.autocast("cuda", torch.bfloat16, torch.cuda.is_bf16_supported(False), cache_enabled=False):
            losses = model.losses(batch) / model.target_counts(batch)
        gradients = torch.autograd.grad(losses.sum(), list(model.parameters()))
        return losses.detach(), torch.cat([each.flatten() for each in gradients])

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step(slot)
    with torch.cuda.graph(graph, stream=stream):
        losses, gradient = step(slot)
    for held, new in zip(tensors_of(slot), tensors_of(other), strict=True):
        held.copy_(new)
    graph.replay()
    assert losses.isfinite().all()
    assert 0 < gradient.norm() < torch.inf
    if not training:
        expected_losses, expected_gradient = step(other)
        torch.testing.assert_close(losses, expected_losses, rtol=0.02, atol=0.02)
        assert (gradient - expected_gradient).norm() < 0.05 * expected_gradient.norm()
