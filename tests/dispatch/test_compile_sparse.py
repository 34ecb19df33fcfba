"""Sparse attention and FlashMLA's functions under torch.compile."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import jitattn
from jitattn.compat import flash_mla
from jitattn.dispatch import operators
from jitattn.dispatch.spellings import SPARSE
from tests.attention.test_sparse import V4, V32
from tests.dispatch.test_compile import compiled, fresh_compiler  # noqa: F401
from tests.support.small_calls import ints, randn
from tests.support.sparse import SparseCase, draw, verify

SMALL = SparseCase(dim=24, dim_v=16, heads=2, topk=9)
INDUCTOR = [pytest.param("cpu", marks=pytest.mark.exhaustive), pytest.param("cuda", marks=pytest.mark.gpu)]


def attend(**arguments):
    return jitattn.sparse_attention(**arguments)


@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_graph_serves_all_sizes():
    fast = compiled(attend)
    for tokens, topk in ((7, 11), (13, 30)):
        case = replace(SMALL, tokens=(tokens,), topk=topk, extra_topk=topk + 1, sinks=True, max_logits=True)
        arguments, wanted = draw(case, "cpu")
        verify(case, fast(**arguments), wanted)


@pytest.mark.parametrize("lse", [False, True])
@pytest.mark.parametrize("max_logits", [False, True])
@pytest.mark.exhaustive
def test_the_operator_declares_its_results(max_logits, lse):
    given = draw(SMALL, "cpu")[0] | {"return_softmax_lse": lse, "return_max_logits": max_logits}
    call = given | {"entry": SPARSE, "k": given["kv"], "out": torch.zeros(5, 2, 16, dtype=torch.bfloat16)}
    results = torch.library.opcheck(torch.ops.jitattn.run_sparse.default, (*map(call.get, operators._SPARSE_NAMES), []))
    assert set(results.values()) == {"SUCCESS"}
    assert_close(compiled(attend)(**given), attend(**given), rtol=0, atol=0)


@pytest.mark.parametrize("device", INDUCTOR)
@pytest.mark.parametrize("case", [V32, replace(V4, lengths="request", max_logits=True)], ids=str)
def test_inductor_writes_a_view_at_its_own_offset(case, device):
    def step(buffer, arguments):
        return jitattn.sparse_attention(**arguments, out=buffer[1])

    (arguments, wanted), fast = draw(case, device), torch.compile(step, fullgraph=True, dynamic=True)
    for start in (0, 2):
        buffer = arguments["q"].new_zeros(4, *wanted[0].shape)
        _, *statistics = fast(buffer[start : start + 2], arguments)
        verify(case, (buffer[start + 1], *statistics), wanted)
        buffer[start + 1] = 0
        assert not buffer.any()


@pytest.mark.exhaustive
def test_a_bad_argument_is_still_named():
    arguments, _ = draw(SMALL, "cpu")
    with pytest.raises(TypeError, match=r"indices has dtype torch\.int64"):
        compiled(attend)(**arguments | {"indices": arguments["indices"].long()})


@pytest.mark.exhaustive
def test_gradients_are_not_lost():
    given, _ = draw(replace(SMALL, dtype="float32"), "cpu")

    def loss(q, kv):
        return jitattn.sparse_attention(q * 2, kv, given["indices"], head_dim_v=16).square().sum()

    inputs = [given[name].nan_to_num().requires_grad_() for name in ("q", "kv")]
    got = torch.autograd.grad(torch.compile(loss, backend="eager")(*inputs), inputs)
    assert_close(got, torch.autograd.grad(loss(*inputs), inputs))


def flash_mla_calls(q, cache, indices, table, lengths):
    schedule = flash_mla.get_mla_metadata()
    return (
        flash_mla.flash_mla_with_kvcache(q, cache, table, lengths, 512, *schedule, causal=True),
        flash_mla.flash_mla_with_kvcache(q, cache, None, None, 512, *schedule, indices=indices),
        flash_mla.flash_mla_sparse_fwd(q[0], cache[0], indices[0, :, None], 0.1, return_log2_lse=True),
    )


@pytest.mark.parametrize(
    ("device", "compiler"), [("cpu", "aot_eager"), pytest.param("cuda", "inductor", marks=pytest.mark.gpu)]
)
def test_flash_mla(device, compiler):
    indices = ints([[3, 70, -1], [-1, -1, -1]], [[0, 1, 2], [127, 5, 5]])
    inputs = randn(2, 2, 16, 576), randn(2, 64, 1, 576), indices, ints([1], [0]), ints(40, 0)
    inputs = [each.to(device) for each in inputs]
    assert_close(torch.compile(flash_mla_calls, fullgraph=True, backend=compiler)(*inputs), flash_mla_calls(*inputs))
