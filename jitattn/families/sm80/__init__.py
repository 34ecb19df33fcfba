"""Hand-written kernels on mma.sync and cp.async, for Ampere, Ada and consumer Blackwell."""

from dataclasses import replace

from jitattn.core.problem import Problem
from jitattn.core.targets import MMA_SYNC
from jitattn.families.cuda import decode
from jitattn.families.cuda.recipes import SERVES, softmax_limit
from jitattn.families.family import Family
from jitattn.families.sm80 import prefill
from jitattn.runtime.launch import Launch

MAX_DECODE_ROWS = 32


def _mixed_launches(problem: Problem) -> tuple[Launch, Launch]:
    """These GPUs start no kernel before the last has ended, so each gets all the SMs, and the same scratch."""
    tokens = decode.few_tokens(problem.variant)
    return decode.launch(problem, tokens, problem.usable_sms, beside_prefill=True), prefill.launch(problem, tokens)


_DECODE = Family(
    name="sm80/decode",
    archs=MMA_SYNC,
    serves=SERVES,
    suits=lambda problem: decode.suits(problem, MAX_DECODE_ROWS),
    variant_limit=softmax_limit,
    recipes=decode.all_recipes,
    steps=decode.launches,
)
_PREFILL = Family(
    name="sm80/prefill",
    archs=MMA_SYNC,
    serves=replace(SERVES, options=SERVES.options | {"block_mask"}),
    variant_limit=softmax_limit,
    recipes=prefill.all_recipes,
    steps=lambda problem: (prefill.launch(problem),),
)
_MIXED = replace(
    _DECODE,
    name="sm80/mixed",
    serves=replace(SERVES, needs=frozenset({"page_table"})),
    suits=decode.is_mixed,
    recipes=lambda *target: (*decode.all_recipes(*target), *prefill.all_recipes(*target)),
    steps=_mixed_launches,
)
FAMILIES = (_DECODE, _MIXED, _PREFILL)
