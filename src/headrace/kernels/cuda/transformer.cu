// The steps of a causal transformer between its matrix products, each in one pass over memory.
// Tensors are read as quads. Sums are in float32.

constexpr int LANES = 32, MAX_QUADS_PER_LANE = 4, LAGS = 3;
// A weight's gradient is summed over so many tokens here, and those sums are added up by the caller.
constexpr int TOKENS_PER_SUM = 8;
constexpr float NORM_EPSILON = 1e-5f;

__device__ inline Quad filled(float value) { return Quad{{value, value, value, value}}; }
__device__ inline Quad operator*(Quad a, float factor) { return a * filled(factor); }
__device__ inline float total(Quad a) { return a.at[0] + a.at[1] + a.at[2] + a.at[3]; }

__device__ inline float warp_total(float value) {
    EACH(i, 5) value += __shfl_xor_sync(ALL_LANES, value, 16 >> i);
    return value;
}

// Dropout's factors are a hash of the seed and the place, so the backward pass makes them again.
struct Dropout {
    u32 seed, threshold;
    float scale;

    // `below` is the probability times 2^32.
    __device__ Dropout(const i64* seeds, i64 below)
        : seed(*seeds), threshold(below), scale(1 / (1 - below * 2.3283064e-10f)) {}

    __device__ float factor(u32 place) const {
        u32 bits = place * 0x9E3779B1u + seed;
        bits = (bits ^ bits >> 16) * 0x85EBCA6Bu;
        bits = (bits ^ bits >> 13) * 0xC2B2AE35u;
        return (bits ^ bits >> 16) >= threshold ? scale : 0;
    }

    __device__ Quad factors(u32 quad) const {
        Quad result;
        EACH(i, 4) result.at[i] = factor(4 * quad + i);
        return result;
    }
};

// The gradient of a result that was given in both types.
__device__ inline Quad joined(const Quad* exact, const Rounded* coarse, i64 at) {
    return (exact ? exact[at] : filled(0)) + (coarse ? widened(coarse[at]) : filled(0));
}

// Token shift, of inputs that are scaled by the root of the width and dropped out. A thread has a quad.
KERNEL shift(Quad* out, Rounded* coarse, const Quad* inputs, const Quad* shares, const i64* first,
             const i64* seed, i64 below, i64 tokens, i64 quads) {
    const i64 at = thread_index(), token = at / quads, column = at - token * quads;
    if (token >= tokens) return;
    const Dropout dropout(seed, below);
    Quad sum = inputs[at] * dropout.factors(at);
    EACH(i, LAGS) {
        const i64 earlier = at - (i + 1) * quads;
        if (token - first[token] > i)
            sum = sum + inputs[earlier] * dropout.factors(earlier) * shares[(LAGS - 1 - i) * quads + column];
    }
    sum = sum * sqrtf(4.0f * quads);
    out[at] = sum;
    coarse[at] = rounded(sum);
}

KERNEL shift_backward(Quad* of_inputs, Quad* of_shares, const Quad* of_out, const Rounded* of_coarse,
                      const Quad* inputs, const Quad* shares, const i64* first, const i64* seed, i64 below,
                      i64 tokens, i64 quads) {
    const i64 group = thread_index() / quads, column = thread_index() - group * quads;
    if (group * TOKENS_PER_SUM >= tokens) return;
    const Dropout dropout(seed, below);
    Quad sums[LAGS] = {};
    for (i64 token = group * TOKENS_PER_SUM; token < tokens && token < (group + 1) * TOKENS_PER_SUM; ++token) {
        const i64 at = token * quads + column;
        const Quad factors = dropout.factors(at) * sqrtf(4.0f * quads), own = inputs[at] * factors;
        Quad gradient = joined(of_out, of_coarse, at);
        EACH(i, LAGS) if (token + i + 1 < tokens && first[token + i + 1] <= token) {
            const Quad later = joined(of_out, of_coarse, at + (i + 1) * quads);
            gradient = gradient + later * shares[(LAGS - 1 - i) * quads + column];
            sums[i] = sums[i] + later * own;
        }
        of_inputs[at] = gradient * factors;
    }
    EACH(i, LAGS) of_shares[(group * LAGS + LAGS - 1 - i) * quads + column] = sums[i];
}

// SwiGLU and dropout. A row of `inputs` has the gates and then the values. A thread has a quad.
__device__ inline Quad sigmoid(Quad gates) {
    EACH(i, 4) gates.at[i] = __fdividef(1, 1 + __expf(-gates.at[i]));
    return gates;
}

KERNEL gate(Rounded* out, const Rounded* inputs, const i64* seed, i64 below, i64 tokens, i64 quads) {
    const i64 at = thread_index(), token = at / quads, place = at + token * quads;
    if (token >= tokens) return;
    const Quad gates = widened(inputs[place]), values = widened(inputs[place + quads]);
    out[at] = rounded(gates * sigmoid(gates) * values * Dropout(seed, below).factors(at));
}

KERNEL gate_backward(Rounded* of_inputs, const Rounded* of_out, const Rounded* inputs, const i64* seed,
                     i64 below, i64 tokens, i64 quads) {
    const i64 at = thread_index(), token = at / quads, place = at + token * quads;
    if (token >= tokens) return;
    const Quad gates = widened(inputs[place]), values = widened(inputs[place + quads]), open = sigmoid(gates);
    const Quad gradient = widened(of_out[at]) * Dropout(seed, below).factors(at) * open;
    of_inputs[place] = rounded(gradient * values * (filled(1) + gates * (filled(1) + open * -1.0f)));
    of_inputs[place + quads] = rounded(gradient * gates);
}

// The LayerNorm of states plus dropped-out changes. A warp has a token, and a lane every 32nd quad of it.
#define EACH_OWN_QUAD(i, column) \
    EACH(i, MAX_QUADS_PER_LANE) if (const i64 column = lane + i * LANES; column < quads)

// Fills `row` with the standardised sum, and gives the inverse of its deviation.
__device__ inline float standardise(Quad* row, const Quad* states, const Rounded* changes, Dropout dropout,
                                    i64 start, int lane, i64 quads) {
    float sum = 0, squares = 0;
    EACH_OWN_QUAD(i, column) {
        row[i] = states[start + column] + widened(changes[start + column]) * dropout.factors(start + column);
        sum += total(row[i]);
    }
    const float mean = warp_total(sum) / (4 * quads);
    EACH_OWN_QUAD(i, column) {
        row[i] = row[i] + filled(-mean);
        squares += total(row[i] * row[i]);
    }
    const float inverse = rsqrtf(warp_total(squares) / (4 * quads) + NORM_EPSILON);
    EACH_OWN_QUAD(i, column) row[i] = row[i] * inverse;
    return inverse;
}

KERNEL add_norm(Quad* out, Rounded* coarse, const Quad* states, const Rounded* changes, const Quad* gains,
                const Quad* biases, const i64* seed, i64 below, i64 tokens, i64 quads) {
    const i64 token = thread_index() / LANES, start = token * quads;
    const int lane = thread_index() % LANES;
    if (token >= tokens) return;
    Quad row[MAX_QUADS_PER_LANE];
    standardise(row, states, changes, Dropout(seed, below), start, lane, quads);
    EACH_OWN_QUAD(i, column) {
        const Quad result = row[i] * gains[column] + biases[column];
        out[start + column] = result;
        coarse[start + column] = rounded(result);
    }
}

// `of_weights` has the gains' and the biases' gradient for each group of tokens.
KERNEL add_norm_backward(Quad* of_states, Rounded* of_changes, Quad* of_weights, const Quad* of_out,
                         const Rounded* of_coarse, const Quad* states, const Rounded* changes,
                         const Quad* gains, const i64* seed, i64 below, i64 tokens, i64 quads) {
    const i64 group = thread_index() / LANES;
    const int lane = thread_index() % LANES;
    if (group * TOKENS_PER_SUM >= tokens) return;
    const Dropout dropout(seed, below);
    Quad of_gains[MAX_QUADS_PER_LANE] = {}, of_biases[MAX_QUADS_PER_LANE] = {};
    for (i64 token = group * TOKENS_PER_SUM; token < tokens && token < (group + 1) * TOKENS_PER_SUM; ++token) {
        const i64 start = token * quads;
        Quad row[MAX_QUADS_PER_LANE], gradients[MAX_QUADS_PER_LANE];
        EACH_OWN_QUAD(i, column) gradients[i] = joined(of_out, of_coarse, start + column);
        const float inverse = standardise(row, states, changes, dropout, start, lane, quads);
        float sum = 0, along = 0;
        EACH_OWN_QUAD(i, column) {
            of_gains[i] = of_gains[i] + gradients[i] * row[i];
            of_biases[i] = of_biases[i] + gradients[i];
            gradients[i] = gradients[i] * gains[column];
            sum += total(gradients[i]);
            along += total(gradients[i] * row[i]);
        }
        sum = warp_total(sum) / (4 * quads);
        along = warp_total(along) / (4 * quads);
        EACH_OWN_QUAD(i, column) {
            const Quad gradient = (gradients[i] + filled(-sum) + row[i] * -along) * inverse;
            of_states[start + column] = gradient;
            of_changes[start + column] = rounded(gradient * dropout.factors(start + column));
        }
    }
    EACH_OWN_QUAD(i, column) {
        of_weights[2 * group * quads + column] = of_gains[i];
        of_weights[(2 * group + 1) * quads + column] = of_biases[i];
    }
}

// Attention to at most `limit` tokens of one's own segment, with ALiBi. A row of `inputs` has all heads'
// queries, then keys, then values. A warp has one head of a token, and a lane one quad of that.
// The work follows the lengths of the sessions, most of which are far shorter than a tile of a tensor core.
struct Head {
    i64 token, head, heads, quads, lane;

    __device__ Head(i64 heads, i64 quads)
        : token(thread_index() / LANES / heads), head(thread_index() / LANES % heads), heads(heads),
          quads(quads), lane(thread_index() % LANES) {}

    // A row of `inputs` is three rows of this.
    __device__ i64 place(i64 row) const { return (row * heads + head) * quads + lane; }

    __device__ Quad read(const Rounded* values, i64 row) const {
        return lane < quads ? widened(values[place(row)]) : filled(0);
    }

    __device__ void write(Rounded* values, i64 row, Quad quad) const {
        if (lane < quads) values[place(row)] = rounded(quad);
    }

    __device__ i64 of(i64 row) const { return row * heads + head; }
    __device__ float scale() const { return rsqrtf(4.0f * quads); }
};

KERNEL attend(Rounded* out, float* log_sums, const Rounded* inputs, const i64* first, const float* slopes,
              const i64* seed, i64 below, i64 tokens, i64 heads, i64 quads, i64 limit) {
    const Head own(heads, quads);
    const i64 token = own.token;
    if (token >= tokens) return;
    const Dropout dropout(seed, below);
    const Quad query = own.read(inputs, 3 * token) * own.scale();
    const int seen = token - first[token] < limit ? token - first[token] + 1 : limit;
    const float slope = slopes[own.head];
    float highest = -3e38f, sum = 0;
    Quad mixed = filled(0);
    for (int lag = 0; lag < seen; ++lag) {
        const Quad key = own.read(inputs, 3 * (token - lag) + 1), value = own.read(inputs, 3 * (token - lag) + 2);
        const float logit = warp_total(total(query * key)) - slope * lag, higher = fmaxf(highest, logit);
        const float shrink = __expf(highest - higher), weight = __expf(logit - higher);
        mixed = mixed * shrink + value * (weight * dropout.factor(own.of(token) * limit + lag));
        sum = sum * shrink + weight;
        highest = higher;
    }
    own.write(out, token, mixed * (1 / sum));
    if (own.lane == 0) log_sums[own.of(token)] = highest + logf(sum);
}

// It also gives `means`: the mean gradient of each query's weights, which `attend_backward_keys` needs.
KERNEL attend_backward_queries(Rounded* of_inputs, float* means, const Rounded* of_out, const Rounded* out,
                               const float* log_sums, const Rounded* inputs, const i64* first,
                               const float* slopes, const i64* seed, i64 below, i64 tokens, i64 heads,
                               i64 quads, i64 limit) {
    const Head own(heads, quads);
    const i64 token = own.token;
    if (token >= tokens) return;
    const Dropout dropout(seed, below);
    const Quad query = own.read(inputs, 3 * token) * own.scale(), gradient = own.read(of_out, token);
    const int seen = token - first[token] < limit ? token - first[token] + 1 : limit;
    const float mean = warp_total(total(gradient * own.read(out, token)));
    const float slope = slopes[own.head], log_sum = log_sums[own.of(token)];
    Quad of_query = filled(0);
    for (int lag = 0; lag < seen; ++lag) {
        const Quad key = own.read(inputs, 3 * (token - lag) + 1), value = own.read(inputs, 3 * (token - lag) + 2);
        const float weight = __expf(warp_total(total(query * key)) - slope * lag - log_sum);
        const float factor = dropout.factor(own.of(token) * limit + lag);
        of_query = of_query + key * (weight * (warp_total(total(gradient * value)) * factor - mean));
    }
    own.write(of_inputs, 3 * token, of_query * own.scale());
    if (own.lane == 0) means[own.of(token)] = mean;
}

KERNEL attend_backward_keys(Rounded* of_inputs, const float* means, const Rounded* of_out,
                            const float* log_sums, const Rounded* inputs, const i64* first, const float* slopes,
                            const i64* seed, i64 below, i64 tokens, i64 heads, i64 quads, i64 limit) {
    const Head own(heads, quads);
    const i64 token = own.token;
    if (token >= tokens) return;
    const Dropout dropout(seed, below);
    const Quad key = own.read(inputs, 3 * token + 1) * own.scale(), value = own.read(inputs, 3 * token + 2);
    const float slope = slopes[own.head];
    Quad of_key = filled(0), of_value = filled(0);
    for (int lag = 0; lag < limit && token + lag < tokens && first[token + lag] <= token; ++lag) {
        const i64 later = token + lag;
        const Quad query = own.read(inputs, 3 * later), gradient = own.read(of_out, later);
        const float weight = __expf(warp_total(total(query * key)) - slope * lag - log_sums[own.of(later)]);
        const float factor = dropout.factor(own.of(later) * limit + lag);
        of_key = of_key + query * (weight * (warp_total(total(gradient * value)) * factor - means[own.of(later)]));
        of_value = of_value + gradient * (weight * factor);
    }
    own.write(of_inputs, 3 * token + 1, of_key * own.scale());
    own.write(of_inputs, 3 * token + 2, of_value);
}
