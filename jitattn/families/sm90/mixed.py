"""A batch of decodes and prefills, whose kernels run side by side. Each takes the requests of its own lengths."""

import math
from collections.abc import Callable
from dataclasses import replace

from jitattn.core.dtypes import FP8
from jitattn.core.problem import Problem
from jitattn.families.cuda import decode, split_kv
from jitattn.families.cuda.recipes import round_up
from jitattn.families.family import Family
from jitattn.families.sm90 import prefill, wide
from jitattn.runtime.launch import Launch

# This fraction of the SMs draws nearly all the bandwidth, and the rest start on the prefills. Above a half, the decode
# kernel's counters would reach those of the prefill kernel's merge.
_DECODE_FRACTION = 0.5
# A chunk that keeps the SMs busy by its own length needs some of the bandwidth itself.
_BESIDE_A_HEAVY_CHUNK, _HEAVY_SCORES_PER_SM = 0.43, 2**18


def _has_many_decodes(problem: Problem) -> bool:
    """Beside its longest request. Small heads need fewer, as their tile's softmax takes longer than their loads."""
    variant, others = problem.variant, problem.batch - 1
    other_tokens = math.prod(problem.layouts.q.shape[:-2]) - problem.max_seqlen_q
    return others >= (16 if variant.head_dim <= 64 else 64) and other_tokens <= others * decode.few_tokens(variant)


def _repays_two_launches(problem: Problem) -> bool:
    """A prefill's tile reads a decode's keys as fast as they come, unless it has to upcast, run hooks or go wide."""
    variant = problem.variant
    is_light = variant.kv_dtype != FP8 and variant.hooks is None and not wide.is_wide(variant)
    fills_a_wave = 16 * problem.batch * problem.kv_heads >= 15 * problem.usable_sms
    return decode.is_mixed(problem) and (fills_a_wave or not is_light or _has_many_decodes(problem))


def _decode_sms(problem: Problem) -> int:
    own_scores = problem.heads * problem.max_seqlen_q**2 // 2
    is_heavy = own_scores >= _HEAVY_SCORES_PER_SM * problem.usable_sms
    return max(int(problem.usable_sms * (_BESIDE_A_HEAVY_CHUNK if is_heavy else _DECODE_FRACTION)), 1)


def _beside(name: str, long: Family, launch: Callable[[Problem, int, int], Launch]) -> Family:
    """`long` is the family for the longer requests, and `launch` makes its launch."""

    def launches(problem: Problem) -> tuple[Launch, Launch]:
        tokens = decode.few_tokens(problem.variant)
        short = decode.launch(problem, tokens, _decode_sms(problem), beside_prefill=True)
        return short, launch(problem, tokens, round_up(short.scratch_bytes, split_kv.LINE_BYTES))

    return replace(
        long,
        name=name,
        serves=replace(long.serves, options=long.serves.options - {"block_mask"}, needs=frozenset({"page_table"})),
        suits=_repays_two_launches,
        recipes=lambda *target: (*decode.all_recipes(*target), *long.recipes(*target)),
        steps=launches,
    )


FAMILY = _beside("sm90/mixed", prefill.FAMILY, prefill.launch)
WIDE_FAMILY = _beside("sm90/wide-mixed", wide.FAMILY, wide.launch)
