"""What the numerical suite does not see of the torch backend: gradients, memory, and its way on a GPU."""

import functools
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import jitattn
from jitattn.families.torch import attention, sdpa, tiles
from tests.attention.test_combinations import any_kernel, random_case
from tests.support import reference
from tests.support.call import prepare
from tests.support.case import PAGED, Case
from tests.support.check import check, verify
from tests.support.small_calls import dense, ints, randn, rotating

aten = torch.ops.aten


class Watcher(TorchDispatchMode):
    """Notes the largest tensor that is allocated, and each operation that on a GPU would wait for it."""

    def __init__(self):
        super().__init__()
        self.largest, self.waits = 0, []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        masks = operation.overloadpacket in (aten.index, aten.index_put_) and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        reads = torch.Tag.data_dependent_output in operation.tags or operation.overloadpacket is aten.nonzero
        if masks or reads or operation.overloadpacket is aten.lift_fresh:
            self.waits.append(operation)
        sizes = [leaf.untyped_storage().nbytes() for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
        self.largest = max([self.largest, *sizes])
        return result


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "QUERIES", 8)
    monkeypatch.setattr(tiles, "KEYS", 16)


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.sampled(every=5)
def test_on_a_gpu_it_reads_no_tensor_in_a_capture_or_without_bounds(seed, pretend, small_tiles, monkeypatch):
    pretend("", "hip")
    monkeypatch.setattr(tiles, "requests_at_once", lambda _: 2)
    case = random_case(seed, any_kernel, 12, 90)
    is_capturing = seed % 2 or case.function == "decode"  # which always has a bound
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: is_capturing)
    call = prepare(case if is_capturing else replace(case, max_seqlen="absent"), "cpu")
    with monkeypatch.context() as patch, Watcher() as watcher:
        patch.setattr(torch.Tensor, "tolist", pytest.fail, raising=False)
        result = call.run()
    assert not watcher.waits
    verify(call, result)


@pytest.mark.parametrize("is_capturing", [False, True])
def test_on_a_gpu_it_does_not_trust_a_bound(is_capturing, pretend, small_tiles, monkeypatch):
    pretend("", "hip")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: is_capturing)
    check(Case(max_seqlen="one"), "cpu")


@pytest.mark.parametrize(
    ("lengths", "calls"), [(((40, 40),) * 3, 1), (((1, 40),) * 3, 1), (((40, 40), (40, 40), (39, 39)), 3)]
)
def test_packed_requests_of_equal_lengths_share_a_call_and_keep_their_bits(lengths, calls):
    call = prepare(Case(lengths), "cpu")
    with mock.patch.object(sdpa, "attend", wraps=sdpa.attend) as attend:
        result = call.run()
    assert attend.call_count == calls
    verify(call, result)
    together = [part.clone() for part in call.rows_of(result)]
    with mock.patch.object(attention, "_attend_as_dense", return_value=False):
        assert all(map(torch.equal, together, call.rows_of(call.run())))


def test_the_watcher_notices_the_cpu_path_reading_lengths():
    with Watcher() as watcher:
        rotating()()
    assert watcher.waits


LENGTHS = ((19, 19), (1, 40), (0, 5), (5, 3), (2, 0))
learning = functools.partial(Case, dtype="float32", head_dim=16, group=2, out=False)


@pytest.mark.parametrize("kind", ["cpu", "hip"])
@pytest.mark.parametrize(
    "case",
    [
        learning(((19, 19),) * 2, "dense", lse=False),
        learning(LENGTHS, lse=False),
        learning(LENGTHS, spare_q=2, spare_k=3, views="misaligned"),
        learning(LENGTHS, window=(7, 0), softcap=2.0, sinks="float32", alibi="per_head"),
        learning(LENGTHS, qv=True, head_dim_v=32, causal=False, chunk=6, **PAGED),
    ],
    ids=str,
)
def test_gradients_match_those_of_the_reference(case, kind, pretend, small_tiles):
    pretend("", kind)

    def loss(out, lse):
        return out.sin().sum() + (lse.clamp(min=-99).cos().sum() if case.lse else 0)

    requests = prepare(case, "cpu").requests
    sinks = None if requests[0].sinks is None else requests[0].sinks.requires_grad_()
    names = ("q", "k", "v", "qv") if case.qv else ("q", "k", "v")
    leaves = [{name: getattr(request, name).clone().requires_grad_() for name in names} for request in requests]
    want = sum(
        loss(*reference.attend(case, replace(request, sinks=sinks, **own)))
        for request, own in zip(requests, leaves, strict=True)
    )
    want.backward()

    # The right gradients, laid out as the inputs are. Whatever holds poison in an input must get a gradient of zero.
    gradients = [{name: leaf.grad.nan_to_num() for name, leaf in own.items()} for own in leaves]
    laid_out = prepare(
        replace(case, poison=0.0), "cpu", [replace(r, **g) for r, g in zip(requests, gradients, strict=True)]
    )
    call = prepare(
        case, "cpu", [replace(request, sinks=None if sinks is None else sinks.detach()) for request in requests]
    )
    inputs = [name for name in call.tensors if name.removesuffix("_cache") in (*names, "sinks")]
    tensors = [call.arguments[name].requires_grad_() for name in inputs]
    got = torch.autograd.grad(loss(*call.rows_of(call.run())), tensors)
    for name, gradient in zip(inputs, got, strict=True):
        torch.testing.assert_close(
            gradient, sinks.grad if name == "sinks" else laid_out.arguments[name], rtol=1e-4, atol=1e-4
        )


@pytest.mark.parametrize("hiding", [{"mask_mod": lambda b, h, q_idx, kv_idx: kv_idx < 0}, {"seqused_k": ints(0)}])
def test_a_call_that_sees_no_key_has_gradients_of_zero(hiding):
    leaves = [torch.randn(5, 2, 16, requires_grad=True) for _ in "qkv"]
    out = jitattn.flash_attn_varlen_func(*leaves, ints(0, 5), ints(0, 5), **hiding)
    assert not any(tensor.any() for tensor in (out, *torch.autograd.grad(out.sum(), leaves)))


def test_gradients_reach_appended_and_rotated_tokens():
    inputs = [randn(2, 3, heads, 64, dtype=torch.float32).requires_grad_() for heads in (4, 2, 2)]
    cache = randn(2, 16, 2, 64, dtype=torch.float32)

    def loss(q, k, v):
        packed = {"k": k.flatten(0, 1), "v": v.flatten(0, 1), "cu_seqlens_k_new": ints(0, 3, 5)}  # one row is padding
        return rotating(q=q, k_cache=cache.clone(), v_cache=-cache, causal=True, **packed)().sin().sum()

    for place, gradient in enumerate(torch.autograd.grad(loss(*inputs), inputs)):
        step = 0.01 * gradient / gradient.norm()
        with torch.no_grad():
            after, before = (
                loss(*(x + sign * step if i == place else x for i, x in enumerate(inputs))) for sign in (1, -1)
            )
        assert (after - before) / 0.02 == pytest.approx(gradient.norm().item(), rel=0.01)


@pytest.mark.parametrize("kind", ["cpu", "hip"])
@pytest.mark.parametrize("options", [{}, {"softcap": 30.0}], ids=["plain", "capped"])
def test_memory_is_linear_in_the_length(options, kind, pretend):
    """All scores would take 64 MiB. That holds for what autograd keeps, too."""
    pretend("", kind)
    q = randn(1, 4096, 1, 8, dtype=torch.float32)
    with Watcher() as watcher:
        jitattn.flash_attn_func(q, q, q, causal=True, **options)
    assert watcher.largest <= 1 << 20

    kept = {}
    q.requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.update({x.data_ptr(): x}), lambda _: None):
        jitattn.flash_attn_func(q, q, q, causal=True, **options)
    assert 0 < sum(tensor.nbytes for tensor in kept.values()) <= 2 << 20


def test_heads_go_through_sdpa_in_groups_with_the_same_result(monkeypatch):
    call = dense(return_attn_probs=True)
    whole = call()
    monkeypatch.setattr(sdpa, "_RESULT_BYTES", 1)
    torch.testing.assert_close(call(), whole, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"softcap": 30.0}], ids=["plain", "capped"])
def test_autocast_does_not_narrow_the_products(options):
    call = dense(**{name: tensor.float() / 3 for name, tensor in dense().keywords.items()}, **options)
    with torch.autocast("cpu", torch.bfloat16):
        out = call(out=torch.empty_like(call.keywords["q"]))  # which keeps the operands in float32
    assert torch.equal(out, call())
