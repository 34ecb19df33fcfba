// The arithmetic between the products: from scores to P, and from dP to dS. All are transposed, with a key to a row.
#pragma once
#include "common/logits.cuh"
#include "common/mask.cuh"
#include "sm90/backward/hooks.cuh"

constexpr int SCORES = BLOCK_QUERIES / 2;  // of one thread

// A statistic's values for a thread's elements i and i + 1.
DEVICE float2 of_columns(const RowStatistics& rows, Statistic statistic, int i) {
  return *reinterpret_cast<const float2*>(&rows.at(statistic, fragment_column(i) + first_column()));
}

// The LSEs of a thread's columns. The first are fetched while S is on its way, since a load is slow beside
// the tensor cores' reads.
class RowLse {
 public:
  DEVICE explicit RowLse(const RowStatistics& rows) : rows_(rows) {
    UNROLL for (int i = 0; i < AHEAD; i++) first_[i] = of_columns(rows, LSE, 4 * i);
  }
  DEVICE float2 of(int i) const { return i / 4 < AHEAD ? first_[i / 4] : of_columns(rows_, LSE, i); }
  DEVICE float2 ceilings(int i) const { return HOOKED ? of_columns(rows_, CEILING, i) : float2{}; }

 private:
  static constexpr int AHEAD = 4;

  const RowStatistics& rows_;
  float2 first_[AHEAD];
};

// The blocks in which all queries see all keys of the group, with no bias. Padding needs no mask, as its LSE is +inf.
DEVICE Range plain_blocks(const Params& p, const Tile& tile, int group) {
  const Range keys = tile.keys(group);
  if (p.alibi_slopes || keys.end > tile.request.k_length) return {0, 0};
  return {ceil_div(max(queries_that_see(p, tile.request, keys.end - 1).begin, 0), BLOCK_QUERIES),
          max(queries_that_see(p, tile.request, keys.begin).end, 0) / BLOCK_QUERIES};
}

// Which scores a thread has in a step.
struct Place {
  const Tile& tile;
  int group, block, head;

  // Those of its first element.
  DEVICE int key() const { return tile.keys(group).begin + fragment_row(0); }
  DEVICE int position() const {
    return tile.request.k_length - tile.request.q_length + block * BLOCK_QUERIES + first_column();
  }
};

struct Plain {
  DEVICE float biased(float logit, int) const { return logit; }
  DEVICE float masked(float logit, int) const { return logit; }
};

// The mask and ALiBi for a thread's element i. Logits are in base 2, but for those that a hook is about to see.
class MaskAndBias {
 public:
  DEVICE MaskAndBias(const Params& p, const Place& place)
      : slope_(p.alibi_slopes ? alibi_slope(p, place.tile.request_index, place.head) * (HOOKED ? LN_2 : 1) : 0) {
    const Request request = place.tile.request;
    const int first_query = place.block * BLOCK_QUERIES, key = place.key();
    distance_ = place.position() - key;
    UNROLL for (int half = 0; half < 2; half++) {
      const Range seen_by = queries_that_see(p, request, key + 8 * half);
      kept_[half] =
          low_bits(columns_before(seen_by.end - first_query)) & ~low_bits(columns_before(seen_by.begin - first_query));
      if (key + 8 * half >= request.k_length) kept_[half] = 0;
    }
  }

  DEVICE float biased(float logit, int i) const {
    return fmaf(-slope_, fabsf(distance_ + (fragment_column(i) - 8 * half_of(i))), logit);
  }
  DEVICE float masked(float logit, int i) const {
    return kept_[half_of(i)] & 1u << (i / 4 * 2 + i % 2) ? logit : minus_infinity();
  }

 private:
  float slope_, distance_;  // from the first element's key to its query
  u32 kept_[2];             // a bit for each column
};

// The built-in mask comes last, and drops whatever came of a hidden score.
template <class Edge> DEVICE void exponentiate(const Params& p, float* scores, u32* probs, const RowLse& lses,
                                               const Place& place, const Edge& edge) {
  const ScoreScale scale = ScoreScale::of(p, p.scale);
  const int request = place.tile.request_index, position = place.position(), key = place.key();
  const auto probability = [&](float score, int i, float lse, float ceiling) {
    if constexpr (!HOOKED) {
      return exp2_approx(edge.masked(edge.biased(fmaf(score, scale.to_log2, -lse), i), i));
    } else {
      const HookedRow row{request, place.head, position + fragment_column(i)};
      const float scaled = edge.biased(score * (SOFTCAP ? p.softcap : p.scale), i);
      return exp2_approx(edge.masked(hooked_exponent(p, row, scaled, key, 8 * half_of(i), lse, ceiling), i));
    }
  };
  UNROLL for (int i = 0; i < SCORES; i += 2) {
    if (HOOKS_LOAD_BY_QUERY && i && i % HOOKED_AT_ONCE == 0) {
      fence_operands<HOOKED_AT_ONCE>(scores + i - HOOKED_AT_ONCE);
      scheduling_barrier();
    }
    const float2 lse = lses.of(i), ceiling = lses.ceilings(i);
    const float left = scale.capped(scores[i]), right = scale.capped(scores[i + 1]);
    scores[i] = probability(left, i, lse.x, ceiling.x);
    scores[i + 1] = probability(right, i + 1, lse.y, ceiling.y);
    if constexpr (SOFTCAP) {
      probs[i / 2] = pack<Q_TYPE>(scores[i], scores[i + 1]);
      scores[i] *= fmaf(-left, left, 1), scores[i + 1] *= fmaf(-right, right, 1);
    }
  }
}

// Leaves P in `scores`. Under a soft cap that is P times the cap's derivative, and P itself goes to `probs`.
DEVICE void scores_to_p(const Params& p, float* scores, u32* probs, const RowLse& lse, const Place& place,
                        bool is_plain) {
  if constexpr (HELD_STEPS == 0) {
    if (is_plain) exponentiate(p, scores, probs, lse, place, Plain{});
    else exponentiate(p, scores, probs, lse, place, MaskAndBias(p, place));
    if constexpr (HOOKED) __syncwarp();  // a hook may branch, and wgmma's instructions want the lanes together
  } else {                               // two paths would need more registers than V has left
    static_assert(!HELD_STEPS || !(SOFTCAP || HOOKED), "this path has neither a cap nor hooks");
    const float to_log2 = ScoreScale::of(p, p.scale).to_log2;
    UNROLL for (int i = 0; i < SCORES; i += 2) {
      const float2 both = lse.of(i);
      scores[i] = fmaf(scores[i], to_log2, -both.x), scores[i + 1] = fmaf(scores[i + 1], to_log2, -both.y);
    }
    if (!is_plain) {
      const MaskAndBias edge(p, place);
      UNROLL for (int i = 0; i < SCORES; i++) scores[i] = edge.masked(edge.biased(scores[i], i), i);
    }
    constexpr int OVERLAPPED_EXPS = SCORES * 3 / 4;
    UNROLL for (int i = 0; i < OVERLAPPED_EXPS; i++) scores[i] = exp2_approx(scores[i]);
    fence_operands<OVERLAPPED_EXPS>(scores);
    scheduling_barrier();  // or ptxas hoists the wait for dP above all the exponentials
    UNROLL for (int i = OVERLAPPED_EXPS; i < SCORES; i++) scores[i] = exp2_approx(scores[i]);
  }
}

DEVICE void round_p(u32* probs, const float* scores) {
  if constexpr (!SOFTCAP) {  // or `scores_to_p` has done it
    UNROLL for (int i = 0; i < SCORES; i += 2) probs[i / 2] = pack<Q_TYPE>(scores[i], scores[i + 1]);
  }
}

DEVICE void widen_p(float* scores, const u32* probs) {
  UNROLL for (int i = 0; i < SCORES; i += 2) {
    const float2 both = unpack(probs[i / 2]);
    scores[i] = both.x, scores[i + 1] = both.y;
  }
}

// The tensor cores then subtract delta from dP, and its loads leave the path between the products.
DEVICE void start_from_delta(float* dp, const RowStatistics& rows) {
  UNROLL for (int i = 0; i < SCORES; i += 2) {
    const float2 both = of_columns(rows, MINUS_DELTA, i);
    dp[i] = both.x, dp[i + 1] = both.y;
  }
  fence_operands<SCORES>(dp);  // a copy that sank below the issue of S would wait for S
}

// dS = P (dP - delta). It lacks the softmax scale, which dQ and dK get as they are rounded.
DEVICE void find_ds(u32* ds, const float* probs, const float* dp) {
  UNROLL for (int i = 0; i < SCORES; i += 2) ds[i / 2] = pack<Q_TYPE>(probs[i] * dp[i], probs[i + 1] * dp[i + 1]);
}

// The sum of a thread's dS, each times its query's weight.
DEVICE float weigh_by_sinks(const float* probs, const float* dp, const RowStatistics& rows) {
  const auto column = [&](int i) { return fmaf(probs[i], dp[i], probs[i + 2] * dp[i + 2]); };
  float2 sums{};
  UNROLL for (int i = 0; i < SCORES; i += 4) {
    const float2 weights =
        unpack_bf16(*reinterpret_cast<const u32*>(&rows.sink_weights[fragment_column(i) + first_column()]));
    sums = {fmaf(column(i), weights.x, sums.x), fmaf(column(i + 1), weights.y, sums.y)};
  }
  return sums.x + sums.y;
}
