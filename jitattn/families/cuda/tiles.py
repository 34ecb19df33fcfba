"""The host's part in the order of tiles, for the prefill kernels and for wide heads."""

from typing import NamedTuple

from jitattn.compiler.recipe import Parameter
from jitattn.core.problem import Problem
from jitattn.families.cuda import split_kv
from jitattn.families.cuda.parameters import Values, by_address

_MAX_SPARE_ROWS = 4
PARAMETERS = (*by_address("out"), *split_kv.PARAMETERS, Parameter("head_packs", "i32"), Parameter("one_result", "i32"))


def packs_of(group_size: int, rows: int) -> list[int]:
    """The numbers of query heads that can share so many rows. Each divides the group, and leaves few rows spare."""
    return [heads for heads in range(1, rows + 1) if group_size % heads == 0 and rows % heads <= _MAX_SPARE_ROWS]


class Shape(NamedTuple):
    packed_heads: int
    rows: int
    tokens: int
    block_keys: int
    ctas: int = 1  # of the cluster that shares a tile
    ctas_per_sm: int = 1


def counts(problem: Problem, shape: Shape, decode_tokens: int) -> tuple[int, int, bool]:
    """The fewest tiles and the most, as far as the shapes say, and whether all requests have the same."""
    layouts, batch, longest = problem.layouts, problem.batch, problem.max_seqlen_q
    tile_tokens, head_packs = shape.tokens, problem.heads // shape.packed_heads
    # The fewest tokens, if no request is padding.
    tokens = layouts.q.shape[0] if layouts.cu_seqlens_q else batch * longest
    tokens = longest if layouts.seqused_q else max(tokens - (batch - 1) * decode_tokens, longest)
    most, are_alike = batch * head_packs * -(-longest // tile_tokens), tokens == batch * longest
    return most if are_alike else head_packs * -(-tokens // tile_tokens), most, are_alike


def schedule(
    problem: Problem, values: Values, shape: Shape, decode_tokens: int, scratch_start: int
) -> tuple[tuple[int, int, int], int]:
    """Adds to `values`, and gives the grid and the bytes of scratch that splits may need."""
    pack, tile_rows, _, block_keys, ctas, ctas_per_sm = shape
    clusters = problem.usable_sms * ctas_per_sm // ctas or 1
    fewest, most, are_alike = counts(problem, shape, decode_tokens)
    splits = split_kv.max_splits(problem, fewest, are_alike, clusters, block_keys)
    values["head_packs"], values["partials_at"], values["max_splits"] = problem.heads // pack, scratch_start, splits
    values["one_result"] = problem.num_splits == 1
    if splits:
        return (ctas * clusters, 1, 1), splits * split_kv.partial_tile_bytes(problem.variant, tile_rows)
    return (ctas * min(clusters, max(most, fewest)), 1, 1), 0
