// One warp's attention over its blocks of one split.
#pragma once
#include "common/hooks.cuh"
#include "sm80/decode/gemm.cuh"
#include "sm80/decode/loader.cuh"

template <int FRAGMENTS> class WarpAttention {
 public:
  DEVICE WarpAttention(const Params& p, const Split& split, const QTile& tile) : p_(p), split_(split), tile_(tile) {}

  // Leaves its rows in `memory.results`.
  DEVICE void run(WarpMemory& memory, int first_key, int stride) {
    float descale;
    // The queries' many small loads would hold up the first keys. Yet a warp's loads return in order, so behind all
    // the keys they would arrive only once the pipeline had run dry.
    KvLoader loader(p_, memory, split_, tile_.kv_head, first_key, stride, [&] {
      UNROLL for (int n = 0; n < FRAGMENTS; n++) queries_[n].load(query_address(n));
      descale = qk_descale(p_, split_.request_index, tile_.kv_head);
    });
    set_up_rows(p_.scale * descale);
    const int first_masked = MASK_MOD ? uniform(mask_start(p_, split_.request_index)) : 0;
    ROLLED for (int key = first_key; key < split_.keys.end; key += stride) {
      float scores[FRAGMENTS][4];
      u32 probs[FRAGMENTS][2];
      gemm_qk(scores, loader.wait_for_keys(), queries_);
      UNROLL for (int n = 0; n < FRAGMENTS; n++) {
        UNROLL for (int i = 0; i < 4; i++) scores[n][i] = rows_[n][i % 2].scale.logit(scores[n][i]);
      }
      if (p_.alibi_slopes) apply_alibi(scores, key);
      if constexpr (SCALES_EARLY) apply_hook<Hook::score>(scores, LN_2, key);
      if (MASK_MOD && key + BLOCK_KEYS > first_masked) apply_hook<Hook::mask>(scores, 1, key);
      UNROLL for (int n = 0; n < FRAGMENTS; n++) {
        UNROLL for (int j = 0; j < 2; j++) softmax(scores[n], n, j, key);
        UNROLL for (int i = 0; i < 2; i++) {
          probs[n][i] = movmatrix_trans(pack<OPERAND>(scores[n][2 * i], scores[n][2 * i + 1]));
        }
      }
      gemm_pv(output_, loader.wait_for_values(), probs);
      loader.advance();
    }
    store(memory.results);
  }

 private:
  // What a lane knows of each of its two rows in a fragment of Q.
  struct Row {
    Range visible;
    ScoreScale scale;
    HookedRow hooked;
    float max = INITIAL_MAX, sum = 0;
  };

  DEVICE static int row_index(int n, int j) { return 8 * n + lane() % 4 * 2 + j; }

  DEVICE const char* query_address(int n) const {
    return tile_.row(8 * n + lane() / 4).in(p_.q, p_.q_batch_stride, p_.q_row_stride, p_.q_head_stride);
  }

  DEVICE void set_up_rows(float scale) {
    UNROLL for (int n = 0; n < FRAGMENTS; n++) {
      queries_[n].convert();
      UNROLL for (int j = 0; j < 2; j++) {
        const float inverse_scale =
            Q_TYPE == Type::bf16 && UPCASTS ? shuffle(queries_[n].inverse_scale, row_index(0, j) * 4) : 1;
        rows_[n][j].scale = ScoreScale::of(p_, scale * inverse_scale);
        rows_[n][j].visible = split_.request.visible_keys(p_, tile_.row(row_index(n, j)).token);
        if constexpr (SCALES_EARLY || MASK_MOD) {
          const QueryRow row = tile_.row(row_index(n, j));
          rows_[n][j].hooked = {row.request, row.head, split_.request.position(row.token)};
        }
      }
    }
  }

  DEVICE static int key_of(int i, int first_key) { return first_key + lane() / 4 + i / 2 * 8; }

  DEVICE void apply_alibi(float (&scores)[FRAGMENTS][4], int first_key) const {
    __syncwarp();  // keeps this a branch, which other calls jump over
    UNROLL for (int n = 0; n < FRAGMENTS; n++) {
      UNROLL for (int i = 0; i < 4; i++) {
        const QueryRow row = tile_.row(row_index(n, i % 2));
        scores[n][i] -=
            alibi_slope(p_, row.request, row.head) * abs(split_.request.position(row.token) - key_of(i, first_key));
      }
    }
  }

  template <Hook HOOK> DEVICE void apply_hook(float (&scores)[FRAGMENTS][4], float factor, int first_key) const {
    UNROLL for (int n = 0; n < FRAGMENTS; n++) {
      UNROLL for (int i = 0; i < 4; i++) {
        const HookedRow& row = rows_[n][i % 2].hooked;
        scores[n][i] = row.apply<HOOK>(p_, scores[n][i] * factor, key_of(0, first_key), i / 2 * 8);
      }
    }
  }

  // Masks one row's two logits, j and j + 2, and turns them into probabilities.
  DEVICE void softmax(float (&scores)[4], int n, int j, int first_key) {
    Row& row = rows_[n][j];
    UNROLL for (int i = j; i < 4; i += 2) {
      const int key = key_of(i, first_key);
      scores[i] = row.visible.begin <= key && key < row.visible.end ? scores[i] : minus_infinity();
      if constexpr (!SOFTMAX) scores[i] = masked_as_zero(scores[i]);
    }
    if constexpr (!SOFTMAX) return;  // every row max stays the same, so merging adds the splits up
    const float new_max = fmaxf(row.max, lanes_max<4, WARP>(fmaxf(scores[j], scores[j + 2])));
    const float rescale = exp2_approx(row.max - new_max);
    UNROLL for (int i = j; i < 4; i += 2) {
      scores[i] = exp2_approx(scores[i] - new_max);
      UNROLL for (auto& step : output_[n]) step[i] *= rescale;
    }
    row.max = new_max;
    row.sum = fmaf(row.sum, rescale, scores[j] + scores[j + 2]);
  }

  DEVICE void store(PartialRow* results) const {
    UNROLL for (int n = 0; n < FRAGMENTS; n++) {
      UNROLL for (int j = 0; j < 2; j++) {
        PartialRow& result = results[row_index(n, j)];
        const float sum = lanes_sum<4, WARP>(rows_[n][j].sum);
        if (lane() < 4) result.max_and_sum = {rows_[n][j].max, sum};
        UNROLL for (int step = 0; step < PV_STEPS; step++) {
          UNROLL for (int i = j; i < 4; i += 2) {
            if (16 * step + i / 2 * 8 < HEAD_DIM_V) {
              reinterpret_cast<float*>(result.output)[output_column(step, i)] = output_[n][step][i];
            }
          }
        }
      }
    }
  }

  const Params& p_;
  const Split& split_;
  const QTile& tile_;
  QFragment queries_[FRAGMENTS];
  Row rows_[FRAGMENTS][2];
  float output_[FRAGMENTS][PV_STEPS][4] = {};
};
