"""What every body and objective must do."""

import pytest
import torch

from headrace.models.next_item.packing import PackedSessions
from tests.models.next_item.sessions import (
    MISS,
    all_scores,
    assert_close,
    batch_of,
    every_pairing,
    new_model,
    random_lists,
    stirred_model,
    train,
)


@every_pairing
def test_evaluation_ranks_by_the_scores_of_prediction_whatever_the_target(device, body, objective):
    model = stirred_model(device, body=body, objective=objective)
    (scores,) = all_scores(model, batch_of([[3, 4, 5]], device))
    ranks = model.target_ranks(batch_of([[3, 4, 5, last] for last in range(3, 20)], device))
    assert ranks.tolist() == [int((scores >= scores[last]).sum()) for last in range(3, 20)]
    assert sorted(ranks.tolist()) == list(range(1, 18))

    among_others = all_scores(model, batch_of([[9, 8], [], [3, 4, 5], [6, 7, 8, 9, 3, 4, 5, 6]], device))
    assert_close(among_others[2], scores)
    assert not torch.allclose(all_scores(model, batch_of([[7, 4, 5]], device))[0], scores, atol=1e-3)


@every_pairing
def test_reserved_ids_are_never_given_and_ties_go_against_the_target(device, body, objective):
    model = stirred_model(device, body=body, objective=objective)
    batch = batch_of([[3, 4, 2], [2, 1], [5, 1], [], [3, 0]], device)
    assert model.top_k(batch, 100)[0].sort().values.tolist() == [list(range(3, 20))] * 5
    assert model.target_ranks(batch).tolist() == [MISS] * 5

    for value in (0.0, 0.5):
        torch.nn.init.constant_(model.items.ids.weight, value)
        assert model.target_ranks(batch_of([[3, 4, 3], [5, 19], [7]], device)).tolist() == [17] * 3


@every_pairing
def test_a_long_session_keeps_its_latest_items(device, body, objective):
    model = stirred_model(device, body=body, objective=objective)
    latest = [3, 4, 5, 6, 7, 8] if objective == "causal" else [4, 5, 6, 7, 8]
    lists = [latest, [9, *latest], [*range(3, 20), *latest], [9, *latest[1:]]]
    alone, longer, longest, changed = all_scores(model, batch_of(lists, device))
    assert_close(longer, alone)
    assert_close(longest, alone)
    assert not torch.allclose(changed, alone, atol=1e-3)
    rank = model.target_ranks(batch_of([[*lists[2], 11]], device))
    assert rank.item() == (alone >= alone[11]).sum()


@every_pairing
def test_slack_and_the_split_of_a_batch_change_no_loss(device, body, objective):
    model = stirred_model(device, body=body, objective=objective, mask_probability=0.4)
    lists = [*random_lists([4, 0, 15, 1, 6, 7, 2]), [2, 5, 1, 2], [2]]
    whole, slack = batch_of(lists, device), batch_of(lists, device, slack=37)
    parts = [batch_of(part, device) for part in (lists[:3], [], lists[3:])] + [batch_of([], device, slack=8)]
    with torch.no_grad():
        exact = model.losses(whole)
        for measure in (model.losses, model.target_counts):
            assert (measure(whole) > 0).all()
            assert_close(measure(slack), measure(whole))
            assert_close(sum(map(measure, parts)), measure(whole))
    assert_close(all_scores(model, slack), all_scores(model, whole))
    assert model.target_ranks(parts[1]).shape == (0,)
    assert model.top_k(parts[1], 5)[0].shape == (0, 5)
    with model.body.register_forward_hook(lambda *_: None):  # It keeps a CPU on the path that a GPU takes.
        assert model.top_k(parts[1], 5)[0].shape == (0, 5)

    with torch.autocast(device.type, torch.bfloat16):
        torch.testing.assert_close(model.losses(whole), exact, rtol=0.05, atol=0)
        nothing = model.train().losses(parts[1])
    nothing.sum().backward()
    assert not any(parameter.grad.any() for parameter in model.parameters() if parameter.requires_grad)


@every_pairing
def test_a_planted_pattern_is_learnt(device, body, objective):
    def walk(start, length):
        return [3 + (start + 3 * step) % 8 for step in range(length)]

    model = new_model(device, body=body, objective=objective, width=32, mask_probability=0.3)
    examples = batch_of([walk(start, length) for start in range(8) for length in (2, 3, 4, 5) * 4], device)
    questions = batch_of([walk(start, 4) for start in range(8)], device)
    # How soon it is learnt depends on the masks that are drawn.
    assert any(train(model, examples, 60).target_ranks(questions).tolist() == [1] * 8 for _ in range(4))


@pytest.mark.parametrize(
    ("body", "objective"),
    [
        *(("transformer", each) for each in ("causal", "masked", "permutation")),
        ("xlnet", "permutation"),
        ("xlnet", "causal"),
        ("gpt2", "causal"),
        ("gru", "causal"),
        ("bert", "masked"),
    ],
)
def test_no_state_depends_on_the_item_that_it_must_predict(device, body, objective):
    model = stirred_model(device, body=body, objective=objective, mask_probability=0.5)
    sessions = PackedSessions(batch_of(random_lists([5, 9]), device), "item")
    questions = model._objective.for_training(sessions, at_random=True)

    def states():
        return questions.of_asked(model._states(sessions, questions.tokens, questions.hidden)).detach()

    before, moved_others = states(), False
    asked = [(at, event) for at, event in enumerate(questions.events.tolist()) if event < 14]
    assert len(asked) == model.target_counts(sessions.batch)[0]
    for at, event in asked:
        original = sessions.ids[event].item()
        sessions.ids[event] = 3 if original != 3 else 4
        after = states()
        sessions.ids[event] = original
        assert_close(after[at], before[at])
        moved_others |= any(not torch.allclose(after[other], before[other], atol=1e-3) for other, _ in asked)
    # Only a masked target is hidden from the other targets too.
    assert moved_others == (objective != "masked")
