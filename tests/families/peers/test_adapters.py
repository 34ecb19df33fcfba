"""What needs none of the libraries. With them, TEST_PEERS runs all of tests/attention: see CONTRIBUTING.md."""

import dataclasses
import sys
from types import SimpleNamespace

import pytest
import torch

import jitattn
from jitattn import Backend, JitAttnError
from jitattn.core import settings
from jitattn.core.problem import Layout
from jitattn.core.variant import Variant
from jitattn.families.peers import flash_builds, flashinfer, host_lengths, xformers
from jitattn.families.registry import OWN
from tests.families.peers import plain_flash, stand_ins
from tests.support.case import LONG, PAGED, Case
from tests.support.check import check
from tests.support.families import family
from tests.support.small_calls import FP8, dense, ints, kvcache, paged, randn, varlen

PEERS = [backend for backend in Backend if backend not in OWN]
EITHER = [
    Case(),
    Case(LONG, window=(100, 0), sinks="float32"),
    Case(causal=False, spare_q=3, spare_k=2, total_q=60, sinks="bfloat16"),
    Case(((5, 9), (5, 9)), "dense", dtype="float16", packed_q=False, packed_k=False),
    Case(function="kvcache", batch_idx=True, leftpad=(0, 7), total_q=40),
    Case(**PAGED, window=(17, 0), appended=(19, 1, 0, 3, 0)),
    Case(((2, 0), (1, 0))),
]
FLASH_ONLY = [
    Case(causal=False, window=(5, 2), softcap=20.0),
    Case(**PAGED, chunk=16),
    Case(**PAGED, dtype="float8_e4m3fn", descales="per_head"),
    Case(**PAGED, head_dim=64, head_dim_v=512, qv=True, kv_heads=1),
]


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    stand_ins.pretend_hopper(monkeypatch)
    jitattn.configure(hub="off")


@pytest.fixture
def libraries(monkeypatch):
    """Each adapter finds its library."""
    monkeypatch.setattr(flash_builds, "find", lambda: flash_builds.described("plain_flash", plain_flash, None))
    for adapter in (flashinfer, xformers):
        monkeypatch.setattr(adapter, "library", SimpleNamespace)


@pytest.mark.parametrize("case", EITHER + FLASH_ONLY, ids=str)
def test_flash_attn(case, libraries):
    jitattn.configure(backend="flash_attn")
    check(dataclasses.replace(case, poison=300.0), "cpu")


@pytest.mark.parametrize("case", EITHER, ids=str)
def test_libraries_that_read_lengths_on_the_host_get_only_rows_and_keys_that_count(case, libraries, monkeypatch):
    def attend(problem, operands, q, requests):
        results = []
        for queries, request in zip(q.split([len(each.queries.slots) for each in requests]), requests, strict=True):
            at = host_lengths.addresses([request.keys], operands.k)
            if operands.page_table is not None:
                at = operands.page_table[at[0], at[1] // case.page_size], at[1] % case.page_size
            window = problem.window_left, problem.window_right
            results.append(plain_flash.attend(queries, operands.k[at], operands.v[at], problem.softmax_scale, window))
        out, lse = map(torch.cat, zip(*results, strict=True))
        assert lse.isfinite().all()
        return out.to(q.dtype), lse

    monkeypatch.setattr(xformers, "_attend", attend)
    jitattn.configure(backend="xformers")
    check(case, "cpu")


def refusal(name, call):
    jitattn.configure(backend=name)
    with pytest.raises(JitAttnError, match=f"The {name} backend .* cannot serve") as raised:
        call()
    return str(raised.value)


def fp8_cache(**changes):
    return kvcache(**dict.fromkeys(("k_cache", "v_cache"), randn(2, 16, 2, 64, dtype=FP8)), **changes)


@pytest.mark.parametrize("name", PEERS)
@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (dense(alibi_slopes=torch.ones(4)), "alibi_slopes"),
        (dense(softmax_scale=-0.5), "-0.5"),
        (dense(softmax=False), "softmax=False"),
        (dense(score_mod=lambda score, b, h, q, k: score * 2), "score_mod"),
        (dense(mask_mod=lambda b, h, q, k: q >= k), "mask_mod"),
        (dense(q=randn(2, 5, 4, 64).requires_grad_()), "gradients"),
        (dense(**dict.fromkeys("qkv", torch.ones(1, 2, 2, 64))), "float32"),
        (dense(**dict.fromkeys("qkv", randn(1, 2, 2, 512))), "512 and 512"),
    ],
)
def test_what_no_adapter_serves(name, call, reason, libraries):
    assert reason in refusal(name, call)


@pytest.mark.parametrize(
    ("name", "call", "reason"),
    [
        ("flash_attn", fp8_cache(), "fp8 queries"),
        ("flash_attn", dense(qv=randn(2, 5, 4, 64)), "qv"),
        ("flash_attn", varlen(k=randn(9, 4, 2, 64), v=randn(9, 4, 2, 64), page_table=ints((3, 1), (2, 7)),
                              seqused_q=ints(2, 2), seqused_k=ints(5, 7), cu_seqlens_k=None), "page_table together"),
        ("flashinfer", dense(window_size=(2, 2)), "(2, 2)"),
        ("flashinfer", dense(attention_chunk=4), "chunk"),
        ("flashinfer", kvcache(cache_leftpad=ints(1, 0)), "cache_leftpad"),
        ("flashinfer", fp8_cache(k_descale=torch.rand(2, 2)), "one k_descale"),
        ("flashinfer", dense(v=randn(2, 7, 4, 64)[:, :, :2]), "same strides"),
        ("xformers", dense(softcap=5.0), "softcap"),
        ("xformers", dense(window_size=(2, -1)), "(2, -1)"),
        ("xformers", fp8_cache(), "float8_e4m3fn"),
    ],
)  # fmt: skip
def test_what_one_adapter_does_not_serve(name, call, reason, libraries):
    assert reason in refusal(name, call)


@pytest.mark.parametrize("name", PEERS)
def test_what_only_the_wrappers_ask_for_is_refused(name, libraries, pretend):
    prepared = pretend()
    paged()()
    [(_, problem)], adapter = prepared, family(name)
    assert adapter.refusal(problem) is None
    for extension in ({"rope": True}, {"blocks": "shared"}):
        assert adapter.variant_refusal(Variant("bfloat16", "bfloat16", 64, 64, **extension), "sm_90a")
    flat = problem.layouts.replace(page_table=Layout((8,), (1,), "int32"))
    assert "one list of pages" in adapter.refusal(problem.replace(layouts=flat))


@pytest.fixture
def installed(monkeypatch):
    """`installed(name=module, ...)` makes these the only ones of the libraries that can be imported."""
    finders = flash_builds.installed, flash_builds._find, flashinfer.library, xformers.library

    def install(**modules):
        for name in ("sgl_kernel.flash_attn", "flash_attn_interface", "fa3_fwd_interface", "flashinfer"):
            monkeypatch.setitem(sys.modules, name, None)
        for name, module in ({"xformers.ops.fmha": None, "kernels": None} | modules).items():
            monkeypatch.setitem(sys.modules, name, module)
        for finder in finders:
            finder.cache_clear()

    yield install
    for finder in finders:
        finder.cache_clear()


@pytest.mark.parametrize("name", PEERS)
def test_a_missing_library_gives_the_remedy(name, installed):
    installed()
    assert "pip install" in refusal(name, dense())


def test_a_build_is_held_to_its_flags_and_an_old_one_is_passed_over(installed):
    flags = {"FLASHATTENTION_DISABLE_LOCAL": True, "FLASHATTENTION_DISABLE_SOFTCAP": False}
    installed(
        flash_attn_interface=SimpleNamespace(flash_attn_varlen_func=lambda q, k, v, return_attn_probs: None),
        fa3_fwd_interface=plain_flash,
        fa3_fwd_config=SimpleNamespace(CONFIG={"build_flags": flags}),
    )
    assert "fa3_fwd_interface was built without windows" in refusal("flash_attn", dense(window_size=(2, 0)))
    check(Case(softcap=20.0, poison=300.0), "cpu")


@pytest.mark.parametrize("backend", PEERS)
def test_a_peer_runs_only_when_it_is_named(backend, libraries):
    assert set(jitattn.explain(dense(softmax_scale=-1.0)).reasons).isdisjoint(PEERS)
    assert jitattn.explain(dense()).backend is Backend.CUDA
    jitattn.configure(backend=backend.upper())
    assert list(jitattn.explain(dense()).reasons) == [Backend.CUDA, Backend.TRITON, Backend.TORCH]
    layer = (32, 128, 8, None, "bf16", "auto", 16)
    assert jitattn.get_attn_backend(*layer, device="cpu").backend is backend
    assert family(backend).variant_refusal(Variant("bfloat16", "bfloat16", 64, 64), "")


def test_the_setting_knows_every_backend():
    assert tuple(Backend) == settings.BACKENDS
