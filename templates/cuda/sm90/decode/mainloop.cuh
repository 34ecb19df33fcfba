// One warp's attention over its steps of one piece.
#pragma once
#include "common/hooks.cuh"
#include "sm90/decode/gemm.cuh"
#include "sm90/decode/loader.cuh"

template <int OCTETS> class WarpAttention {
 public:
  DEVICE WarpAttention(const Params& p, const Piece& piece, const Unit& unit) : p_(p), piece_(piece), unit_(unit) {}

  // Leaves its rows in `memory.results`. `while_waiting` is called once the first keys have been asked for.
  template <class Action> DEVICE void run(WarpMemory& memory, int first_key, int stride, Action while_waiting) {
    // A warp's loads return in order. Behind the keys, the queries would arrive only once the ring had run dry.
    UNROLL for (int n = 0; n < OCTETS; n++) queries_[n].load(query_address(n));
    KeyStream stream(p_, memory, piece_, unit_.kv_head, first_key, stride);
    set_up_rows();
    while_waiting(unit_);
    const int first_masked = MASK_MOD ? uniform(mask_start(p_, piece_.request_index)) : 0;
    ROLLED for (int key = first_key; key < piece_.keys.end; key += stride) {
      float scores[OCTETS][4];
      u32 weights[OCTETS][2];
      multiply_keys(scores, stream.wait_for_keys(), queries_);
      UNROLL for (int n = 0; n < OCTETS; n++) {
        UNROLL for (int i = 0; i < 4; i++) scores[n][i] = rows_[n][i % 2].units.logit(scores[n][i]);
      }
      if (p_.alibi_slopes) subtract_distances(scores, key);
      if constexpr (TRUE_SCORES) apply_hook<Hook::score>(scores, LN_2, key);
      if (MASK_MOD && key + STEP_KEYS > first_masked) apply_hook<Hook::mask>(scores, 1, key);
      UNROLL for (int n = 0; n < OCTETS; n++) {
        UNROLL for (int j = 0; j < 2; j++) weigh(scores[n], n, j, key);
        UNROLL for (int i = 0; i < 2; i++) weights[n][i] =
            transposed(pack<OPERAND>(scores[n][2 * i], scores[n][2 * i + 1]));
      }
      multiply_values(output_, stream.wait_for_values(), weights);
      stream.advance();
    }
    store(memory.results);
  }

 private:
  // What a lane knows of each of its two rows in an octet.
  struct Row {
    Range visible;
    ScoreUnits units;
    HookedRow hooked;
    float top = NO_KEY_YET, sum = 0;
  };

  DEVICE static int row_index(int n, int j) { return 8 * n + lane() % 4 * 2 + j; }

  DEVICE const char* query_address(int n) const {
    return unit_.row(8 * n + lane() / 4).in(p_.q, p_.q_batch_stride, p_.q_row_stride, p_.q_head_stride);
  }

  DEVICE void set_up_rows() {
    const float scale = p_.scale * product_descale(p_, piece_.request_index, unit_.kv_head);
    UNROLL for (int n = 0; n < OCTETS; n++) {
      queries_[n].convert();
      UNROLL for (int j = 0; j < 2; j++) {
        const float shrunk_by =
            ELEMENT == Type::bf16 && WIDENS ? from_lane(queries_[n].shrunk_by, row_index(0, j) * 4) : 1;
        rows_[n][j].units = ScoreUnits::of(p_, scale * shrunk_by);
        rows_[n][j].visible = piece_.request.visible_keys(p_, unit_.row(row_index(n, j)).token);
        if constexpr (TRUE_SCORES || MASK_MOD) {
          const QueryRow row = unit_.row(row_index(n, j));
          rows_[n][j].hooked = {row.request, row.head, piece_.request.position(row.token)};
        }
      }
    }
  }

  DEVICE static int key_of(int i, int first_key) { return first_key + lane() / 4 + i / 2 * 8; }

  DEVICE void subtract_distances(float (&scores)[OCTETS][4], int first_key) const {
    __syncwarp();  // keeps this a branch, which other calls jump over
    UNROLL for (int n = 0; n < OCTETS; n++) {
      UNROLL for (int i = 0; i < 4; i++) {
        const QueryRow row = unit_.row(row_index(n, i % 2));
        scores[n][i] -=
            alibi_slope(p_, row.request, row.head) * abs(piece_.request.position(row.token) - key_of(i, first_key));
      }
    }
  }

  template <Hook HOOK> DEVICE void apply_hook(float (&scores)[OCTETS][4], float factor, int first_key) const {
    UNROLL for (int n = 0; n < OCTETS; n++) {
      UNROLL for (int i = 0; i < 4; i++) {
        const HookedRow& row = rows_[n][i % 2].hooked;
        scores[n][i] = row.apply<HOOK>(p_, scores[n][i] * factor, key_of(0, first_key), i / 2 * 8);
      }
    }
  }

  // Turns one row's two logits, j and j + 2, into weights.
  DEVICE void weigh(float (&scores)[4], int n, int j, int first_key) {
    Row& row = rows_[n][j];
    UNROLL for (int i = j; i < 4; i += 2) {
      const int key = key_of(i, first_key);
      scores[i] = row.visible.begin <= key && key < row.visible.end ? scores[i] : minus_infinity();
      if constexpr (!SOFTMAX) scores[i] = hidden_as_zero(scores[i]);
    }
    if constexpr (!SOFTMAX) return;  // all bases stay equal, so merging adds the pieces up
    const float top = fmaxf(row.top, lanes_max<4, WARP>(fmaxf(scores[j], scores[j + 2]))),
                shrink = exp2_approx(row.top - top);
    UNROLL for (int i = j; i < 4; i += 2) {
      scores[i] = exp2_approx(scores[i] - top);
      UNROLL for (auto& step : output_[n]) step[i] *= shrink;
    }
    row.top = top;
    row.sum = fmaf(row.sum, shrink, scores[j] + scores[j + 2]);
  }

  DEVICE void store(PartialRow* results) const {
    UNROLL for (int n = 0; n < OCTETS; n++) {
      UNROLL for (int j = 0; j < 2; j++) {
        PartialRow& result = results[row_index(n, j)];
        const float sum = lanes_sum<4, WARP>(rows_[n][j].sum);
        if (lane() < 4) result.base_and_sum = {rows_[n][j].top, sum};
        UNROLL for (int step = 0; step < OUTPUT_STEPS; step++) {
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
  const Piece& piece_;
  const Unit& unit_;
  QueryOctet queries_[OCTETS];
  Row rows_[OCTETS][2];
  float output_[OCTETS][OUTPUT_STEPS][4] = {};
};
