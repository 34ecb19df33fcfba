"""The calls that vLLM's backend makes for images, and under context parallelism. The server is not needed."""

import math
from dataclasses import replace

import pytest
import torch

import jitattn
from jitattn.integrations import spans
from jitattn.integrations.vllm import context_parallel
from tests.support.backends import COMPILED, TORCH, for_cases
from tests.support.call import prepare
from tests.support.case import Case

STEP = Case(((200, 200), (1, 90), (0, 0), (150, 330), (1, 1), (9, 40)), page_size=16, packed_k=False, total_q=384)
# Spans that start a request or touch, that lie in the cache wholly or in part, and that end it or outlast the step.
SPANS = {0: [(150, 199), (0, 20), (21, 140)], 1: [(3, 89)], 3: [(10, 100), (170, 260), (300, 400)], 5: [(20, 31)]}


def assert_attends(call, out, visible):
    """The bound allows three roundings to bfloat16: of P, of a partial result and of the last."""
    for index, (request, got) in enumerate(zip(call.requests, out.split([n for n, _ in STEP.lengths]), strict=True)):
        keys = torch.arange(len(request.k), device=out.device)
        mask = visible(index, keys[len(keys) - len(request.q) :, None], keys)
        q, k, v = (each.float().transpose(0, 1) for each in (request.q, request.k, request.v))
        k, v = (each.repeat_interleave(call.case.group, 0) for each in (k, v))
        weights = (q @ k.mT * call.case.head_dim**-0.5).where(mask, -torch.inf).softmax(-1)
        assert ((got.transpose(0, 1) - weights @ v).abs() <= 3 * 2**-8 * (weights @ v.abs())).all()


@pytest.mark.parametrize("left", [-1, 60])
@for_cases([STEP], (TORCH, *COMPILED))
def test_spans_see_ahead_to_their_ends(backend, case, left):
    call = prepare(case, backend.device)
    given, lengths = call.arguments, [keys for _, keys in case.lengths]
    lengths[1] += 3  # after a step with drafts, the host has only a bound
    pieces = spans.pieces_of(SPANS, given["cu_seqlens_q"].tolist(), lengths, given["seqused_k"])
    spans.attend(given["q"], given["k"], given["v"], pieces, given["page_table"], left, out=given["out"])

    def visible(request, q, k):
        seen = k <= q
        for first, last in SPANS.get(request, ()):
            seen |= (first <= q) & (q <= last) & (first <= k) & (k <= last)
        return seen if left < 0 else seen & (q - k <= left)

    assert_attends(call, given["out"][call.query_rows], visible)


def test_a_step_in_which_no_query_sees_ahead_is_not_cut():
    assert spans.pieces_of({0: [(3, 31)], 1: [(0, 4)]}, [0, 9, 10], [40, 5], torch.tensor([40, 5])) is None


def merged(a, a_lse, b, b_lse):
    """LSEs are natural, and (tokens, heads)."""
    out, lse = jitattn.merge_state(a, a_lse.contiguous() / math.log(2), b, b_lse.contiguous() / math.log(2))
    return out, lse * math.log(2)


@for_cases([replace(STEP, kv_heads=1, group=8, total_q=0)], (TORCH, *COMPILED))
def test_two_ranks_parts_and_their_merge(backend, case):
    call = prepare(case, backend.device)
    q, out = call.arguments["q"], call.arguments["out"]
    own = [torch.cat([getattr(each, name)[len(each.k) - len(each.q) :] for each in call.requests]) for name in "kv"]
    own = [each.to(q.dtype) for each in own]
    options = {name: call.arguments[name] for name in ("cu_seqlens_q", "max_seqlen_q")}
    partials = {}

    def run(rank):
        heads, held = slice(4 * rank, 4 * rank + 4), []
        for each in call.requests:
            keys = slice(rank, len(each.k) - len(each.q), 2)
            held.append(replace(each, k=each.k[keys], v=each.v[keys]))
        given = prepare(case, backend.device, held).arguments
        context = {name: given[name] for name in ("k", "v", "seqused_k", "max_seqlen_k")}

        def combine(*partial):
            partials[rank] = partial
            return [each[:, heads] for each in merged(*partial, *partials.get(1 - rank, partial))]

        def merge(into, a, a_lse, b, b_lse):
            into.copy_(merged(a, a_lse.T, b, b_lse.T)[0])

        ranks = context_parallel.Ranks(lambda _: q, combine, merge)
        context["block_table"] = given["page_table"]
        context_parallel.attend(q[:, heads], *own, out[:, heads], ranks, context, True, **options)

    for rank in (0, 1, 0):  # the first run only leaves its part for the second
        run(rank)
    assert_attends(call, out, lambda _, q, k: k <= q)
