"""How many ways a call's keys are split, and the scratch that this takes."""

from jitattn.core.problem import Problem
from jitattn.families.triton.tiles import Role

_CTAS_PER_SM: dict[Role, int] = {"prefill": 1, "decode": 2}  # that it takes to keep the GPU busy
_MAX_ROWS_PER_SM = 512  # of partial results; this bounds the scratch memory
_MAX_SPLITS = 64
_MIN_SPLIT_KEYS = 128
_INTERPRETER_SMS = 16  # so that it splits keys as a GPU would


def usable_sms(problem: Problem) -> int:
    return max((problem.device.sms or _INTERPRETER_SMS) - problem.sm_margin, 1)


def choose(problem: Problem, role: Role, ctas: int, tile_rows: int) -> tuple[int, int]:
    """How many ways to split the keys of `ctas` tiles, and the fewest keys that deserve a split."""
    sms, keys = usable_sms(problem), problem.max_seqlen_k
    if problem.window_left >= 0 and problem.window_right >= 0:
        keys = min(keys, problem.window_left + problem.max_seqlen_q + problem.window_right)
    if problem.num_splits > 0:
        wanted, min_keys = problem.num_splits, 0
    elif (wanted := _CTAS_PER_SM[role] * (sms // ctas)) > 1 or role == "prefill":
        min_keys = _MIN_SPLIT_KEYS
    else:
        # The batch fills the GPU, but one long request among short ones would be left to finish alone.
        wanted, min_keys = 4, 2048
    useful = keys // min_keys if min_keys else wanted
    affordable = _MAX_ROWS_PER_SM * sms // (ctas * tile_rows)
    return max(min(wanted, useful, affordable, _MAX_SPLITS), 1), min_keys


def scratch_bytes(problem: Problem, rows: int, splits: int) -> int:
    """As `partial_address` in templates/triton/split_kv.py lays it out."""
    return 4 * rows * splits * (problem.variant.head_dim_v + 4)
