// The backward pass of `crossed + original * projected` in a cross layer, in one pass over memory.
// The tensors are bfloat16, of [examples, quads]. A thread has one quad of EXAMPLES_PER_SUM examples.

constexpr int EXAMPLES_PER_SUM = 32, AHEAD = 4;

// `of_original` is added to if `has_earlier`, and also gets the gradient of `crossed` if that `is_original`.
// `of_bias` gets partial sums of `of_projected`, which the caller adds up.
KERNEL backward(Rounded* __restrict__ of_projected, Rounded* __restrict__ of_original, Quad* __restrict__ of_bias,
                const Rounded* __restrict__ of_result, const Rounded* __restrict__ original,
                const Rounded* __restrict__ projected, i64 examples, i64 quads, i64 has_earlier, i64 is_original) {
    const i64 first = thread_index() / quads * EXAMPLES_PER_SUM, quad = thread_index() % quads;
    if (first >= examples) return;
    Quad sum = {};
    for (i64 base = first; base < min(first + EXAMPLES_PER_SUM, examples); base += AHEAD) {
        Rounded given[AHEAD], factors[AHEAD], others[AHEAD], earlier[AHEAD];
        EACH(i, AHEAD) {
            const i64 at = min(base + i, examples - 1) * quads + quad;
            given[i] = of_result[at], factors[i] = original[at], others[i] = projected[at];
            earlier[i] = has_earlier ? of_original[at] : Rounded{};
        }
        EACH(i, AHEAD) if (base + i < examples) {
            const i64 at = (base + i) * quads + quad;
            const Quad gradient = widened(given[i]), product = gradient * widened(factors[i]);
            const Quad total = widened(earlier[i]) + gradient * widened(others[i]);
            of_projected[at] = rounded(product);
            of_original[at] = rounded(is_original ? total + gradient : total);
            sum = sum + product;
        }
    }
    of_bias[thread_index()] = sum;
}
