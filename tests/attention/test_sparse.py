"""Sparse attention, on every backend, with NaN in every slot that no index names."""

from dataclasses import replace

import pytest
import torch

import jitattn
from tests.support.backends import CUDA, EMULATED_CUDA, INTERPRETER, ON_GPU, TORCH, TRITON, on
from tests.support.bounds import FLOAT32_TOLERANCE
from tests.support.memory import bits
from tests.support.sparse import SparseCase, draw, verify

V32 = SparseCase(packed=True, page_size=64)
V4 = SparseCase(dim=512, packed=True, page_size=64, tokens=(3, 2), topk=128, extra_topk=90, sinks=True)
FORMATS = [SparseCase(), SparseCase(dim=512, sinks=True, lengths="token"), V32, replace(V4, lengths="request")]


def check(case, device):
    arguments, wanted = draw(case, device)
    results = jitattn.sparse_attention(**arguments)
    verify(case, results, wanted)
    return results


@pytest.mark.sanitizer
@on(TORCH, INTERPRETER, EMULATED_CUDA, *ON_GPU)
@pytest.mark.parametrize("case", FORMATS, ids=str)
def test_each_format(backend, case):
    check(case, backend.device)


@on(TORCH, EMULATED_CUDA, *ON_GPU)
@pytest.mark.parametrize(
    "case",
    [
        replace(case, **changes)
        for changes in (
            {"tokens": (45,), "max_logits": True, "lengths": "token", "topk": 70},
            {"tokens": (1,), "heads": 128, "topk": 2048, "holes": False, "lengths": ""},
            {"tokens": (2, 3), "heads": 70, "page_size": 6, "extra_topk": 64, "lengths": "token", "num_splits": 1},
            {"tokens": (3,), "heads": 32, "topk": 700, "sinks": True},
            {"topk": 0, "extra_topk": 3, "heads": 1},
            {"topk": 0, "extra_topk": 0, "max_logits": True},
        )
        for case in FORMATS
    ],
    ids=str,
)
@pytest.mark.sampled(every=7)
def test_sizes(backend, case):
    check(case, backend.device)


@on(INTERPRETER, TRITON)
@pytest.mark.parametrize(
    "case",
    [
        SparseCase((4,), 3, 40, 32, topk=75, extra_topk=50, lengths="token", sinks=True, max_logits=True, num_splits=3),
        SparseCase((2,), 35, 24, 24, topk=20, extra_topk=3, num_splits=64),  # most splits are empty
        *(replace(case, tokens=(3,), topk=300, extra_topk=100, sinks=True, max_logits=True) for case in FORMATS),
    ],
    ids=str,
)
@pytest.mark.sampled(every=6)
def test_split_keys(backend, case):
    check(case, backend.device)


@on(CUDA, TRITON)
@pytest.mark.parametrize("tokens", [67, 300, 1100])
@pytest.mark.parametrize("case", FORMATS, ids=str)
def test_more_tokens_than_sms(backend, case, tokens):
    check(replace(case, tokens=(tokens,), heads=128 if tokens < 100 else 64, topk=330), backend.device)


@on(TORCH, *ON_GPU)
def test_float16(backend):
    check(SparseCase(dtype="float16", sinks=True), backend.device)


@on(TORCH, INTERPRETER, TRITON)
def test_other_head_sizes(backend):
    check(SparseCase(dim=104, dim_v=72, heads=3, topk=40, max_logits=True), backend.device)


@on(TORCH, EMULATED_CUDA, *ON_GPU)
def test_views_are_read_and_written_as_they_lie(backend):
    case = SparseCase(tokens=(2, 3), lengths="token", sinks=True, topk=40)
    arguments, wanted = draw(case, backend.device)
    for name in ("indices", "topk_length", "sinks"):
        arguments[name] = torch.stack([arguments[name]] * 2, -1)[..., 0]
    buffer = arguments["q"].new_zeros(2, 4, 32, 512)
    for q, out in [(arguments["q"], buffer[:, :3, 16:]), (arguments["q"].mT.contiguous().mT, buffer[:, 1:, :16])]:
        results = jitattn.sparse_attention(**arguments | {"q": q, "out": out})
        assert results[0] is out
        verify(case, results, wanted)
        out.zero_()
        assert not buffer.any()


@on(TORCH, EMULATED_CUDA, *ON_GPU)
def test_an_empty_cache_has_no_key(backend):
    arguments, _ = draw(SparseCase(topk=9), backend.device)
    out, lse = jitattn.sparse_attention(**arguments | {"kv": arguments["kv"].new_empty(0, 1, 576)})
    assert not out.any() and (lse == -torch.inf).all()
    no_tokens = {name: arguments[name][:0] for name in ("q", "indices")}
    assert jitattn.sparse_attention(**arguments | no_tokens)[0].shape == (0, 16, 512)


@on(TORCH, *ON_GPU)
def test_unsplit_a_token_does_not_depend_on_its_batch(backend):
    arguments, _ = draw(replace(V32, tokens=(40,), num_splits=1), backend.device)
    whole = jitattn.sparse_attention(**arguments)
    alone = jitattn.sparse_attention(**arguments | {name: arguments[name][7:8] for name in ("q", "indices")})
    assert all(torch.equal(bits(part[7:8]), bits(own)) for part, own in zip(whole, alone, strict=True))


@on(*ON_GPU)
@pytest.mark.parametrize("case", [V32, replace(V32, topk=700), replace(V4, lengths="request")], ids=str)
def test_a_graph_replays_with_new_indices(backend, case):
    arguments, _ = draw(case, "cuda")
    jitattn.sparse_attention(**arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = jitattn.sparse_attention(**arguments)
    fresh, wanted = draw(replace(case, seed=1), "cuda")
    for name, tensor in fresh.items():
        if isinstance(tensor, torch.Tensor):
            bits(arguments[name]).copy_(bits(tensor))
    graph.replay()
    verify(case, results, wanted)


def test_gradients():
    arguments, _ = draw(SparseCase(dim=24, dim_v=16, heads=2, topk=9, dtype="float32", holes=False), "cpu")
    q, kv = (arguments[name].nan_to_num().requires_grad_() for name in ("q", "kv"))
    keys = kv[arguments["indices"].long(), 0]
    plain = (q @ keys.mT * 24**-0.5).softmax(-1) @ keys[..., :16]
    ours = jitattn.sparse_attention(q, kv, arguments["indices"], head_dim_v=16)
    gradients = (torch.autograd.grad(out.square().sum(), (q, kv)) for out in (ours, plain))
    torch.testing.assert_close(*gradients, rtol=FLOAT32_TOLERANCE, atol=FLOAT32_TOLERANCE)


@pytest.mark.parametrize(("arch", "family"), [("sm_90a", "sm90/sparse"), ("sm_80", "triton/sparse")])
def test_its_families(pretend, arch, family):
    pretend(arch)
    assert jitattn.explain(jitattn.sparse_attention, **draw(V4, "cpu")[0]).family == family


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("q", lambda q: q.half(), TypeError, "q has dtype torch.float16, but must be bfloat16, as kv is packed"),
        ("q", lambda q: q[0, 0], ValueError, "q has shape"),
        ("head_dim_v", lambda _: 600, ValueError, "head_dim_v is 600"),
        ("kv", lambda kv: kv[..., :528], NotImplementedError, "kv has 528 bytes a key"),
        ("kv", lambda kv: kv[:, ::2], ValueError, "each page of a packed cache must be contiguous"),
        ("kv", lambda kv: kv[0], ValueError, "its scales lie at the end of each page"),
        ("kv", lambda kv: kv[:, :1].contiguous(), ValueError, r"kv has strides \(584, .* A cache is never copied"),
        ("extra_kv", lambda kv: kv.bfloat16(), TypeError, "extra_kv has dtype torch.bfloat16"),
        ("extra_kv", lambda _: None, ValueError, "extra_indices is given, but extra_kv is None"),
        ("indices", lambda _: None, TypeError, "indices is None"),
        ("indices", lambda indices: indices.long(), TypeError, "indices has dtype torch.int64"),
        ("extra_indices", lambda indices: indices[:2], ValueError, r"must be \(3, 2, \[1,\] topk\)"),
        ("topk_length", lambda _: torch.ones(6).int(), ValueError, r"must be \(3, 2\) or \(3,\)"),
        ("sinks", lambda sinks: sinks[1:], ValueError, "sinks has shape"),
        ("out", lambda _: torch.empty(3, 2, 16, 512), TypeError, "out has dtype"),
        ("out", lambda _: torch.empty(512).bfloat16().expand(3, 2, 16, -1), ValueError, "entries share memory"),
    ],
)
def test_a_bad_argument_is_named(name, change, error, message):
    arguments, _ = draw(V4, "cpu")
    with pytest.raises(error, match=message):
        jitattn.sparse_attention(**arguments | {name: change(arguments.get(name))})
