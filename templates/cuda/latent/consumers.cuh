// 64 rows of 512 outputs are too many for one warpgroup's registers, so two hold half of the columns each.
// One of them scores the keys and hands its weights to the other.
#pragma once
#include "attention/edge.cuh"
#include "attention/partial.cuh"
#include "attention/softmax.cuh"
#include "latent/shared.cuh"

// What both consumers do.
template <int SIDE> struct OutputHalf {
  float output[HALF_COLUMNS / 2] = {};
  u32 weights[STEP_KEYS / 4];
  float base[2], sum[2];

  DEVICE void add_block(Shared& shared, u32 item) {
    pin<HALF_COLUMNS / 2>(output);
    pin<STEP_KEYS / 4>(weights);
    wgmma_begin();
    UNROLL for (int step = 0; step < STEP_KEYS / 16; step++) {
      const u64 values = shared.keys[item % STAGES].latent.across_rows(step, SIDE * HALF_COLUMNS / 64);
      wgmma_registers<HALF_COLUMNS>(output, weights + 4 * step, values);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin<HALF_COLUMNS / 2>(output);
    pin<STEP_KEYS / 4>(weights);
    shared.key_pipe.free(item).arrive_if(threadIdx.x % WARPGROUP == 0);
  }

  DEVICE void store(const Params& p, const Piece& piece, const Unit& unit) const {
    const bool speaks_for_row = SIDE == 0 && first_column() == 0;
    UNROLL for (int half = 0; half < 2; half++) {
      if (fragment_row(half) >= unit.rows) continue;
      const int column = SIDE * HALF_COLUMNS + first_column();
      if (piece.shares.end - piece.shares.begin > 1) {
        PartialRow& partial = partial_row(p, piece.shares, blockIdx.y, blockIdx.x, fragment_row(half));
        float2* const to = reinterpret_cast<float2*>(partial.output) + column / 2;
        UNROLL for (int i = 2 * half; i < HALF_COLUMNS / 2; i += 4) {
          to[fragment_column(i) / 2] = {output[i], output[i + 1]};
        }
        if (speaks_for_row) partial.base_and_sum = {base[half], sum[half]};
        continue;
      }
      const QueryRow row = unit.row(fragment_row(half));
      const RowEnd end = RowEnd::of(base[half], sum[half], sink_of(p, row.head));
      u32* const to = reinterpret_cast<u32*>(output_row(p, row)) + column / 2;
      UNROLL for (int i = 2 * half; i < HALF_COLUMNS / 2; i += 4) {
        to[fragment_column(i) / 2] = pack<OUTPUT>(output[i] * end.factor, output[i + 1] * end.factor);
      }
      if (p.lse && speaks_for_row) store_lse(p, row.request, row.head, row.row, end.lse);
    }
  }
};

DEVICE void score_block(float* scores, const Block& queries, const Block& keys) {
  wgmma_begin();
  wgmma_shared<STEP_KEYS, false>(scores, queries.latent.along_rows(0), keys.latent.along_rows(0));
  UNROLL for (int step = 1; step < HEAD_DIM_V / 16; step++) {
    wgmma_shared<STEP_KEYS, true>(scores, queries.latent.along_rows(step), keys.latent.along_rows(step));
  }
  UNROLL for (int step = 0; step < ceil_div(HEAD_DIM, 16); step++) {
    wgmma_shared<STEP_KEYS, true>(scores, queries.rotary.along_rows(step), keys.rotary.along_rows(step));
  }
  wgmma_commit();
  wgmma_wait<0>();
  pin<STEP_KEYS / 2>(scores);
}

DEVICE void hand_over(Shared& shared, u32 item, const OutputHalf<0>& mine) {
  const int thread = threadIdx.x % WARPGROUP;
  shared.handover_pipe.wait_for_room(item);
  UNROLL for (int i = 0; i < STEP_KEYS / 16; i++) {
    const u32* const four = mine.weights + 4 * i;
    shared.handover.weights[i][thread] = {four[0], four[1], four[2], four[3]};
  }
  shared.handover.bases_and_sums[thread] = {mine.base[0], mine.base[1], mine.sum[0], mine.sum[1]};
  shared.handover_pipe.full(item).arrive();
}

// Follows the scoring consumer if that has raised a row's base.
DEVICE void take_over(Shared& shared, u32 item, bool first, OutputHalf<1>& mine) {
  const int thread = threadIdx.x % WARPGROUP;
  shared.handover_pipe.wait_until_full(item);
  UNROLL for (int i = 0; i < STEP_KEYS / 16; i++) {
    const uint4 four = shared.handover.weights[i][thread];
    mine.weights[4 * i] = four.x, mine.weights[4 * i + 1] = four.y, mine.weights[4 * i + 2] = four.z,
                     mine.weights[4 * i + 3] = four.w;
  }
  const float4 rows = shared.handover.bases_and_sums[thread];
  shared.handover_pipe.free(item).arrive();
  if (!first && any_lane(rows.x != mine.base[0] || rows.y != mine.base[1])) {
    const float shrink[2] = {exp2_approx(mine.base[0] - rows.x), exp2_approx(mine.base[1] - rows.y)};
    UNROLL for (int i = 0; i < HALF_COLUMNS / 2; i++) mine.output[i] *= shrink[half_of(i)];
  }
  mine.base[0] = rows.x, mine.base[1] = rows.y, mine.sum[0] = rows.z, mine.sum[1] = rows.w;
}

DEVICE void score_and_accumulate(const Params& p, Shared& shared, Share& share) {
  const ScoreUnits units = ScoreUnits::of(p, positive(p.scale));
  u32 turn = 0, item = 0;
  for_each_piece(p, share, [&](const Piece& piece, const Unit& unit, int steps) {
    const Range plain = piece.request.keys_seen_by_all(p, unit.tokens());
    Range visible[2];
    UNROLL for (int half = 0; half < 2; half++) visible[half] =
        piece.request.visible_keys(p, unit.row(fragment_row(half)).token);
    RunningSoftmax<ELEMENT> softmax(units.to_log2);
    OutputHalf<0> mine;
    shared.query_pipe.wait_until_full(turn);
    ROLLED for (int step = 0, key = piece.keys.begin; step < steps; step++, key += STEP_KEYS, item++) {
      const bool last = step == steps - 1;
      float scores[STEP_KEYS / 2];
      shared.key_pipe.wait_until_full(item);
      score_block(scores, shared.queries, shared.keys[item % STAGES]);
      shared.query_pipe.free(turn).arrive_if(last && threadIdx.x % WARPGROUP == 0);

      UNROLL for (float& score : scores) score = units.capped(score);
      if (any_lane(key < plain.begin || key + STEP_KEYS > plain.end)) hide_invisible<STEP_KEYS>(scores, visible, key);
      if (step == 0) softmax.start<STEP_KEYS>(mine.weights, scores);
      else softmax.advance<STEP_KEYS, 0>(mine.weights, scores, mine.output, [] {});
      UNROLL for (int half = 0; half < 2; half++) {
        mine.base[half] = softmax.base(half);
        mine.sum[half] = last ? softmax.sum(half) : 0;
      }
      hand_over(shared, item, mine);
      mine.add_block(shared, item);
    }
    turn++;
    mine.store(p, piece, unit);
  });
}

DEVICE void accumulate(const Params& p, Shared& shared, Share& share) {
  u32 item = 0;
  for_each_piece(p, share, [&](const Piece& piece, const Unit& unit, int steps) {
    OutputHalf<1> mine;
    ROLLED for (int step = 0; step < steps; step++, item++) {
      take_over(shared, item, step == 0, mine);  // the other consumer has seen the block land
      mine.add_block(shared, item);
    }
    mine.store(p, piece, unit);
    // Tells the merge kernel where the request's pieces are.
    if (p.balances && blockIdx.x == 0 && blockIdx.y == piece.shares.begin && threadIdx.x % WARPGROUP == 0) {
      shares_of_requests(p)[piece.request_index] = piece.shares;
    }
  });
}
