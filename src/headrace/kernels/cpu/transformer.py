"""A causal transformer's first and last steps for a few sessions, where PyTorch's calls outlast the work.

`first` has the first token of each token's segment.
"""

import numpy as np

from headrace.kernels.cpu.primitives import Array, compiled
from headrace.kernels.cpu.top_k import dot


@compiled
def latest_events(
    read: Array,
    first: Array,
    last: Array,
    is_unknown: Array,
    ids: Array,
    offsets: Array,
    is_known: Array,
    limit: int,
) -> int:
    """Pack the ids of each session's latest events into `read`, and return how many they are.

    `last` gets each session's last token, or -1 if it has none.
    """
    count = 0
    for row in range(len(last)):
        start, is_unknown[row] = count, True
        for event in range(max(offsets[row], offsets[row + 1] - limit), offsets[row + 1]):
            if not 0 <= ids[event] < len(is_known):
                raise IndexError("An item's id is out of range.")
            read[count], first[count] = ids[event], start
            is_unknown[row] &= not is_known[ids[event]]
            count += 1
        last[row] = count - 1 if count > start else -1
    return count


@compiled
def directions(out: Array, states: Array, normalises: bool, scale: float, epsilon: float) -> None:
    """The states times `scale`, and if it `normalises` over the root of their mean square."""
    for row in range(len(states)):
        size = np.sqrt(dot(states[row], states[row]) / states.shape[1] + epsilon) if normalises else 1.0
        for column in range(states.shape[1]):
            out[row, column] = states[row, column] * np.float32(scale / size)


@compiled
def shift(out: Array, inputs: Array, shares: Array, first: Array) -> None:
    """The inputs times the root of their width, plus `shares` of the tokens before, the earliest first."""
    scale = np.float32(np.sqrt(inputs.shape[1]))
    for token in range(len(inputs)):
        for column in range(inputs.shape[1]):
            out[token, column] = inputs[token, column] * scale
        for lag in range(1, min(len(shares), token - first[token]) + 1):
            _add_product(out[token], inputs[token - lag], shares[len(shares) - lag], scale)


@compiled
def layer(
    out: Array,
    states: Array,
    first: Array,
    asked: Array,
    slopes: Array,
    limit: int,
    matrices: tuple[Array, Array, Array, Array],
    vectors: tuple[Array, ...],
    epsilon: float,
) -> None:
    """One layer's output for the `asked` tokens, each of which sees at most `limit`. That of -1 is zero.

    `matrices` are the weights of the attention's two linear layers and the feed-forward's two. `vectors` are
    their biases, and then the weight and bias of each of the two norms.
    """
    width = states.shape[1]
    mixed, hidden = np.empty(width, np.float32), np.empty(4 * width, np.float32)
    for row in range(len(asked)):
        token, state = asked[row], out[row]
        if token < 0:
            state[:] = 0
            continue
        seen = states[max(first[token], token - limit + 1) : token + 1]
        _attend(mixed, seen, slopes, matrices[0], vectors[0])
        for column in range(width):
            state[column] = states[token, column] + dot(matrices[1][column], mixed) + vectors[1][column]
        _normalise(state, vectors[4], vectors[5], epsilon)
        for column in range(4 * width):
            hidden[column] = dot(matrices[2][column], state) + vectors[2][column]
        gated = hidden[: 2 * width]
        for column in range(2 * width):
            gated[column] *= hidden[2 * width + column] / (np.float32(1) + np.exp(-gated[column]))
        for column in range(width):
            state[column] += dot(matrices[3][column], gated) + vectors[3][column]
        _normalise(state, vectors[6], vectors[7], epsilon)


@compiled
def _attend(out: Array, seen: Array, slopes: Array, weights: Array, biases: Array) -> None:
    """What the last of `seen` takes from them all.

    With one query it is cheaper to project the query back, and the mean state forward, than to make each
    token's key and value. The keys' bias moves all logits alike, so it drops out.
    """
    count, width = seen.shape
    size = width // len(slopes)
    scale, logits = np.float32(1 / np.sqrt(size)), np.empty(count, np.float32)
    probe, mean = np.empty(width, np.float32), np.empty(width, np.float32)
    for head in range(len(slopes)):
        probe[:], mean[:] = 0, 0
        for column in range(head * size, (head + 1) * size):
            query = dot(weights[column], seen[count - 1]) + biases[column]
            _add_multiple(probe, weights[width + column], query * scale)
        highest, total = np.float32(-np.inf), np.float32(0)
        for token in range(count):
            logits[token] = dot(probe, seen[token]) - slopes[head] * np.float32(count - 1 - token)
            highest = max(highest, logits[token])
        for token in range(count):
            share = np.exp(logits[token] - highest)
            total += share
            _add_multiple(mean, seen[token], share)
        for column in range(head * size, (head + 1) * size):
            out[column] = dot(weights[2 * width + column], mean) / total + biases[2 * width + column]


@compiled
def _normalise(state: Array, weight: Array, bias: Array, epsilon: float) -> None:
    mean = 0.0
    for column in range(len(state)):
        mean += state[column]
    for column in range(len(state)):
        state[column] -= np.float32(mean / len(state))
    scale = np.float32(1 / np.sqrt(dot(state, state) / len(state) + epsilon))
    for column in range(len(state)):
        state[column] = state[column] * scale * weight[column] + bias[column]


@compiled
def _add_multiple(total: Array, values: Array, factor: float) -> None:
    for column in range(len(total)):
        total[column] += values[column] * factor


@compiled
def _add_product(total: Array, values: Array, shares: Array, factor: np.float32) -> None:
    for column in range(len(total)):
        total[column] += values[column] * factor * shares[column]
