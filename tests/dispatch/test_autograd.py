"""How a forward and a backward pass on kernels fit into torch."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import jitattn
from jitattn.compat import flash_attn, flash_attn_interface, flashinfer
from jitattn.compat.torch import flex_attention, scaled_dot_product_attention
from tests.support.backends import COMPILED, INTERPRETER, TORCH, on
from tests.support.small_calls import dense, ints, paged, randn

KERNELS = on(INTERPRETER, *COMPILED)
attend = functools.partial(jitattn.flash_attn_func, causal=True)


def leaves_on(backend, dtype=torch.bfloat16):
    values = torch.randn(3, 1, 9, 1, 64, generator=torch.Generator().manual_seed(0))
    return [each.to(backend.device, dtype).requires_grad_() for each in values]


def gradients(function, leaves, **keywords):
    return torch.autograd.grad(function(*leaves).float().sin().sum(), leaves, **keywords)


def plainly(q, k, v):
    q, k, v = (each.float().transpose(1, 2) for each in (q, k, v))
    scores = (q @ k.mT / 8).masked_fill(torch.ones(9, 9, device=q.device).triu(1).bool(), -torch.inf)
    return (scores.softmax(-1) @ v).transpose(1, 2)


def assert_near(got, want):
    for each, other in zip(got, want, strict=True):
        assert (each.float() - other.float()).norm() < 0.02 * other.float().norm()


@pytest.mark.parametrize(
    ("arch", "call", "forward", "backward"),
    [
        ("sm_100a", dense(), "triton/attention", "triton/backward"),
        ("sm_90a", dense(dropout_p=0.1), "triton/attention", "triton/backward"),
        ("sm_90a", dense(**dict.fromkeys("qkv", randn(1, 300, 1, 512))), "sm90/wide", "torch/backward"),
        ("sm_90a", paged(), "sm90/decode", "torch/backward"),
    ],
)
def test_each_pass_is_selected_by_itself(arch, call, forward, backward, pretend):
    pretend(arch)
    assert jitattn.explain(call).backward is None
    selection = jitattn.explain(call, q=call.keywords["q"].clone().requires_grad_())
    assert (selection.family, selection.backward.family) == (forward, backward)


def test_a_forced_backend_never_leaves_the_backward_pass_to_torch(pretend):
    pretend()
    jitattn.configure(backend="cuda")
    with pytest.raises(jitattn.JitAttnError, match="cannot serve the gradients of"):
        paged(q=randn(2, 3, 4, 64).requires_grad_())()


def test_which_tensors_need_gradients_is_part_of_the_key(pretend):
    pretend()
    q, slopes = randn(2, 5, 4, 64).requires_grad_(), torch.ones(4)
    assert "Attention" in dense(q=q, alibi_slopes=slopes)().grad_fn.name()
    assert torch.autograd.grad(dense(q=q, alibi_slopes=slopes.requires_grad_())().sum(), slopes)[0].all()


def test_the_forward_pass_has_the_callers_num_splits(pretend):
    prepared, q = pretend(), randn(2, 5, 4, 64).requires_grad_()
    for num_splits in (1, 0, 3):
        dense(q=q, num_splits=num_splits)()
    assert [problem.num_splits for _, problem in prepared] == [1, 0, 3]


def test_both_ways_of_asking_for_determinism_reach_the_family(pretend):
    prepared, q = pretend(), randn(2, 5, 4, 64).requires_grad_()
    for keywords, by_torch in (({}, False), ({"deterministic": True}, False), ({"causal": True}, True)):
        out = dense(q=q, **keywords)()
        torch.use_deterministic_algorithms(by_torch)
        try:
            out.sum().backward()
        finally:
            torch.use_deterministic_algorithms(False)
    assert [problem.deterministic for name, problem in prepared if "backward" in name] == [False, True, True]


@KERNELS
def test_torchs_backward_pass_follows_a_kernels_forward_pass(backend):
    leaves = leaves_on(backend)
    out = attend(*leaves)
    jitattn.configure(backend="torch")
    assert_near(torch.autograd.grad(out.float().sin().sum(), leaves), gradients(plainly, leaves))


@KERNELS
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_drops_the_same_pairs_again(backend, reentrant):
    jitattn.configure(backend="triton")
    results, dropping = [], functools.partial(attend, dropout_p=0.5)
    for function in (dropping, functools.partial(checkpoint, dropping, use_reentrant=reentrant)):
        leaves = leaves_on(backend)
        torch.manual_seed(0)
        function(*leaves).sum().backward()
        results.append([leaf.grad for leaf in leaves])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@KERNELS
def test_autocast_narrows_float32_operands(backend):
    leaves = leaves_on(backend, torch.float32)
    with torch.autocast(backend.device, torch.bfloat16):
        assert attend(*leaves[:2], leaves[2].bfloat16()).dtype == torch.bfloat16
        assert_near(gradients(attend, leaves), gradients(plainly, leaves))


def test_a_float32_call_notices_autocast_each_time():
    torch.compiler.reset()
    x = torch.ones(1, 3, 1, 8)
    for function in (attend, attend, torch.compile(lambda *qkv: attend(*qkv), fullgraph=True, backend="eager")):
        for dtype in (torch.float32, torch.bfloat16):
            with torch.autocast("cpu", torch.bfloat16, enabled=dtype != torch.float32):
                assert function(x, x, x).dtype == dtype


@KERNELS
def test_second_derivatives(backend):
    def penalty(function):
        first = gradients(function, leaves, create_graph=True)
        return torch.autograd.grad(sum(each.float().square().sum() for each in first), leaves)

    leaves = leaves_on(backend)
    assert_near(penalty(functools.partial(attend, window_size=(9, 0))), penalty(plainly))


@KERNELS
def test_a_callers_out_joins_the_graph_and_a_later_write_to_an_input_is_noticed(backend):
    leaves = leaves_on(backend)
    out = torch.empty_like(leaves[0])
    assert_near(gradients(lambda *given: attend(*given, out=out) * 0 + out, leaves), gradients(plainly, leaves))
    result = attend(leaves[0], k := leaves[1].clone(), leaves[2])
    k.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def step(q, k, v, sinks):
    out, lse = jitattn.flash_attn_func(q * 2, k, v, causal=True, sinks=sinks, return_attn_probs=True)
    again = checkpoint(scaled_dot_product_attention, *(x.transpose(1, 2) for x in (out, k, v)), use_reentrant=False)
    return again.transpose(1, 2) + lse.mT[..., None]


@on(TORCH, INTERPRETER, *COMPILED)
def test_a_compiled_step_has_no_break(backend):
    torch.compiler.reset()
    leaves = [*leaves_on(backend), torch.ones(1, device=backend.device, requires_grad=True)]
    compiler = "inductor" if backend.device == "cuda" else "aot_eager"
    assert_near(gradients(torch.compile(step, fullgraph=True, backend=compiler), leaves), gradients(step, leaves))


@pytest.mark.exhaustive
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_graph_trains_all_lengths_with_dropout():
    def packed(x, offsets):
        return jitattn.flash_attn_varlen_func(x, -x, x * 2, offsets, offsets, causal=True, dropout_p=0.25)

    torch.compiler.reset()
    fast = torch.compile(packed, fullgraph=True, dynamic=True, backend="aot_eager")
    for offsets in (ints(0, 3, 8), ints(0, 1, 7, 13)):
        x, results = torch.randn(int(offsets[-1]), 2, 16, requires_grad=True), []
        for function in (fast, packed):
            torch.manual_seed(0)
            results.append(torch.autograd.grad(function(x, offsets).sin().sum(), x))
        torch.testing.assert_close(*results)


def heads_first(function):
    return lambda *tensors: function(*(each.transpose(1, 2) for each in tensors)).transpose(1, 2)


def by_a_wrapper(q, k, v):
    workspace, offsets = torch.empty(1 << 20, dtype=torch.uint8, device=q.device), ints(0, 9)
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace)
    wrapper.plan(offsets, offsets, 1, 1, 64, causal=True, q_data_type=q.dtype)
    return [wrapper.run(q[0], k[0], v[0] * 2, v_scale=0.5) for _ in range(2)][-1][None]


def packed_by(function, **keywords):
    return lambda q, k, v: function(q[0], k[0], v[0], *[ints(0, 9).to(q.device)] * 2, 9, 9, causal=True, **keywords)


def causal_scores(score, b, h, q_idx, kv_idx):
    return torch.where(kv_idx <= q_idx, score, -torch.inf)


def with_a_mask(q, k, v):
    return scaled_dot_product_attention(q, k, v, torch.full((9, 9), -1e9, device=q.device).triu(1))


INTERFACES = {
    "wrapper": by_a_wrapper,
    "flash_attn": lambda *qkv: flash_attn.flash_attn_qkvpacked_func(torch.stack(qkv, 2), causal=True),
    "flash_attn_varlen": packed_by(flash_attn.flash_attn_varlen_func, deterministic=True),
    "flash_attn_interface": packed_by(flash_attn_interface.flash_attn_varlen_func, deterministic=True),
    "sdpa": heads_first(functools.partial(scaled_dot_product_attention, is_causal=True)),
    "sdpa_mask": heads_first(with_a_mask),
    "flex": heads_first(functools.partial(flex_attention, score_mod=causal_scores)),
    "flashinfer": lambda q, k, v: flashinfer.single_prefill_with_kv_cache(q[0], k[0], v[0], causal=True)[None],
}


@KERNELS
@pytest.mark.parametrize("name", INTERFACES)
def test_other_libraries_interfaces_train_on_kernels(backend, name):
    leaves = leaves_on(backend)
    assert_near(gradients(INTERFACES[name], leaves), gradients(plainly, leaves))


@KERNELS
def test_a_row_whose_keys_all_have_a_huge_bias_shares_its_gradient_evenly(backend):
    leaves = leaves_on(backend)
    mask = torch.full((9, 9), torch.finfo(torch.float32).min, device=backend.device)
    out = heads_first(functools.partial(scaled_dot_product_attention, attn_mask=mask))(*leaves)
    dq, dk, dv = torch.autograd.grad(out.sum(), leaves)
    assert dq.isfinite().all() and dk.isfinite().all()
    assert_near([dv], [torch.ones_like(dv)])
