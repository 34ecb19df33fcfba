// The scales of a work tile's scores.
#pragma once
#include "common/logits.cuh"

// What multiplies q, qv and their scores. Over an fp8 cache each part of a key has a descale of its own. The larger
// joins the scores' scale, and the other part's queries shrink. They also take a negative scale's sign.
struct QueryScales {
  float rope = 1, nope = 1, scores;

  template <class AnyParams> DEVICE QueryScales(const AnyParams& p, const WorkTile& work) : scores(p.scale) {
    if constexpr (!QV && !INDICES) {
      scores *= qk_descale(p, work.request_index(), work.tile(p).kv_head);
      nope = scores < 0 ? -1 : 1;
    } else if constexpr (QV && KV_TYPE == Type::e4m3) {
      const int request = work.request_index(), head = work.tile(p).kv_head;
      const float of_queries = descale(p.q_descale, p.q_descale_batch_stride, p.q_descale_head_stride, request, head);
      rope = qk_descale(p, request, head), nope = of_queries * value_descale(p, request, head);
      const float common = fmaxf(fabsf(rope), fabsf(nope));
      rope = rope == common ? 1 : rope / common, nope = nope == common ? 1 : nope / common;
      scores *= common;
    }
  }
};
