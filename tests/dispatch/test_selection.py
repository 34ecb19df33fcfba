import logging
import os

import pytest
import torch

import jitattn
from jitattn import Backend
from jitattn.core.variant import Variant
from jitattn.families.registry import layer_refusal, recipes_for
from tests.support.families import change
from tests.support.small_calls import appending, dense, kvcache, randn, varlen

LAYER = {
    "num_heads": 32,
    "head_size": 128,
    "num_kv_heads": 8,
    "sliding_window": None,
    "dtype": torch.bfloat16,
    "kv_cache_dtype": "auto",
    "block_size": 16,
    "device": "cpu",
}


def same(shape=(2, 5, 4, 64), dtype=torch.bfloat16, **changes):
    return dense(**dict.fromkeys("qkv", randn(*shape, dtype=dtype)), **changes)


@pytest.mark.parametrize(
    ("arch", "call", "backend", "reason"),
    [
        ("sm_90a", dense(), Backend.CUDA, None),
        ("sm_80", dense(), Backend.CUDA, None),
        ("sm_120a", dense(), Backend.CUDA, None),
        ("sm_100a", dense(), Backend.TRITON, "sm_100a"),
        ("sm_86", same((2, 5, 4, 512)), Backend.TRITON, "up to 256"),
        ("sm_75", dense(), Backend.TORCH, "sm_75"),
        ("", dense(), Backend.TORCH, "not an NVIDIA GPU"),
        ("sm_90a", same(dtype=torch.float32), Backend.TORCH, "float32"),
        ("sm_90a", same((2, 5, 4, 100)), Backend.TORCH, "multiples of 8"),
        ("sm_90a", same((2, 5, 3, 72), torch.float8_e4m3fn), Backend.TRITON, "16 with fp8"),
        ("sm_90a", same((2, 5, 4, 36), torch.float8_e4m3fn), Backend.TORCH, "multiples of 8"),
        ("sm_90a", dense(alibi_slopes=torch.ones(4, requires_grad=True)), Backend.TORCH, "gradients"),
    ],
)
def test_the_first_backend_that_serves_a_call_gets_it(arch, call, backend, reason, pretend):
    prepared = pretend(arch)
    selection = jitattn.explain(call)
    assert not prepared
    assert selection.backend is backend
    assert list(selection.reasons) == list(Backend)[: list(Backend).index(backend)]
    assert all(reason in text for text in selection.reasons.values())
    call()
    assert [name for name, _ in prepared] == ([] if backend is Backend.TORCH else [selection.family])
    assert jitattn.explain(call) == selection  # also once the call is prepared


def test_a_backend_may_refuse_one_call_of_a_variant_that_it_serves(pretend, monkeypatch):
    prepared = pretend()
    change(monkeypatch, "sm90/prefill", limit=lambda problem: "it has sinks" if problem.layouts.sinks else None)
    dense()()
    dense(sinks=randn(4))()
    assert [name for name, _ in prepared] == ["sm90/prefill", "triton/attention"]
    assert str(jitattn.explain(dense(sinks=randn(4)))) == "triton (cuda: it has sinks)"


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"causal": True}, {"softcap": 5.0}], ids=["plain", "capped"])
def test_gradients_on_a_real_gpu_match_those_on_a_cpu(options, warnings):
    def gradients(device):
        inputs = [randn(2, 300, heads, 64).float().to(device).requires_grad_() for heads in (4, 2)]
        out = jitattn.flash_attn_func(inputs[0], inputs[1], inputs[1].flip(1), **options)
        return [gradient.cpu() for gradient in torch.autograd.grad(out.sin().sum(), inputs)]

    before = jitattn.stats()["fallbacks"]
    torch.testing.assert_close(gradients("cuda"), gradients("cpu"), rtol=1e-3, atol=1e-3)
    assert (len(warnings()), jitattn.stats()["fallbacks"]) == (1, before + 1)


def test_explain_writes_nothing_and_refuses_other_functions():
    call = appending()
    before = call.keywords["k_cache"].clone()
    assert jitattn.explain(jitattn.flash_attn_with_kvcache, **call.keywords).backend is Backend.TORCH
    assert torch.equal(call.keywords["k_cache"], before)
    with pytest.raises(ValueError, match="sinks"):
        jitattn.explain(call, sinks=randn(3))
    with pytest.raises(TypeError, match="function is"):
        jitattn.explain(abs, 1)
    call()
    assert not torch.equal(call.keywords["k_cache"], before)


@pytest.mark.parametrize(
    ("arch", "forced", "families"),
    [
        ("sm_90a", None, ["cuda/append", "sm90/decode"]),
        ("sm_89", "cuda", ["cuda/append", "sm80/decode"]),
        ("sm_90a", "triton", ["triton/append", "triton/attention"]),
        ("sm_100a", None, ["triton/append", "triton/attention"]),
    ],
)
def test_each_backend_appends_for_itself(arch, forced, families, pretend):
    prepared = pretend(arch)
    jitattn.configure(backend=forced)
    appending()()
    assert [name for name, _ in prepared] == families


def test_falling_to_torch_on_a_gpu_warns_once_and_counts(pretend, warnings):
    pretend()
    before = jitattn.stats()["fallbacks"]
    for tokens in (5, 6, 5):
        same((2, tokens, 4, 64), torch.float32)()
    (warning,) = warnings()
    assert "torch" in warning
    assert "float32" in warning
    assert jitattn.stats()["fallbacks"] == before + 2


def test_torch_on_a_cpu_or_by_name_is_no_fallback(pretend, warnings):
    before = jitattn.stats()["fallbacks"]
    dense()()
    os.environ["JITATTN_BACKEND"] = "Torch"
    prepared = pretend()
    dense()()
    assert (prepared, warnings(), jitattn.stats()["fallbacks"]) == ([], [], before)


def test_gradients_that_no_kernel_gives_warn_once(pretend, warnings):
    pretend()
    dense(alibi_slopes=torch.ones(4, requires_grad=True))()
    varlen(alibi_slopes=torch.ones(4, requires_grad=True))()
    (warning,) = warnings()
    assert "gradients" in warning


@pytest.mark.parametrize(
    ("name", "call", "reason"),
    [
        ("cuda", dense(), "not an NVIDIA GPU"),
        ("triton", dense(), "TRITON_INTERPRET"),
        ("triton", dense(alibi_slopes=torch.ones(4, requires_grad=True)), "gradients"),
    ],
)
def test_a_forced_backend_that_cannot_serve_raises_with_its_reason(name, call, reason):
    os.environ.pop("TRITON_INTERPRET", None)
    jitattn.configure(backend=name)
    with pytest.raises(jitattn.JitAttnError, match=f"{name} backend.*{reason}"):
        call()


def test_the_interpreter_serves_only_when_triton_is_named():
    os.environ["TRITON_INTERPRET"] = "1"
    assert jitattn.explain(dense()).backend is Backend.TORCH
    jitattn.configure(backend="triton")
    assert jitattn.explain(dense()).backend is Backend.TRITON


@pytest.mark.parametrize(
    ("arch", "changes", "backend"),
    [
        ("sm_90a", {}, Backend.CUDA),
        ("sm_90a", {"num_heads": 71, "num_kv_heads": 3, "sliding_window": 4096, "block_size": 1}, Backend.CUDA),
        ("sm_80", {"kv_cache_dtype": "fp8", "dtype": "float16"}, Backend.CUDA),
        ("sm_100a", {}, Backend.TRITON),
        ("sm_90a", {"dtype": torch.float32}, Backend.TORCH),
        ("sm_90a", {"head_size": 100}, Backend.TORCH),
        ("sm_70", {}, Backend.TORCH),
        ("", {}, Backend.TORCH),
    ],
)
def test_the_backend_of_a_layer(arch, changes, backend, pretend, caplog):
    pretend(arch)
    jitattn.configure(log="info")
    assert jitattn.which_attn_to_use(**LAYER | changes) is backend
    assert jitattn.get_attn_backend(**LAYER | changes).backend is backend
    assert [record.levelno for record in caplog.records] == [logging.INFO] * list(Backend).index(backend)


def test_the_override_reaches_a_layer_that_was_asked_about_before(pretend):
    pretend()
    first = jitattn.get_attn_backend(**LAYER)
    assert jitattn.get_attn_backend(**LAYER) is first
    jitattn.configure(backend="triton")
    assert jitattn.get_attn_backend(**LAYER).get_name() == "TRITON"
    with pytest.raises(jitattn.JitAttnError, match="float32"):
        jitattn.which_attn_to_use(**LAYER | {"dtype": torch.float32})


def test_a_backend_class_is_bound_to_its_backend(pretend):
    prepared = pretend()
    jitattn.configure(backend="triton")
    bound = jitattn.get_attn_backend(**LAYER)
    jitattn.configure(backend=None)
    varlen()()
    bound.flash_attn_varlen_func(**varlen().keywords)
    bound().flash_attn_with_kvcache(**kvcache().keywords)
    assert [name for name, _ in prepared] == ["sm90/prefill", "triton/attention", "triton/attention"]


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"dtype": torch.int8}, ValueError),
        ({"kv_cache_dtype": "fp8_e5m2"}, ValueError),
        ({"kv_cache_dtype": torch.float16}, ValueError),
        ({"head_size": 0}, ValueError),
        ({"block_size": "16"}, TypeError),
    ],
)
def test_a_bad_layer_is_refused_by_name(changes, error):
    with pytest.raises(error, match=f"^{next(iter(changes))} is"):
        jitattn.get_attn_backend(**LAYER | changes)


def test_the_recipes_of_a_variant_span_the_backends_and_the_append():
    variant = Variant("bfloat16", "bfloat16", 128, 128, group_size=4, mask="causal")
    wide = Variant("bfloat16", "bfloat16", 512, 512)  # with ALiBi, its prefills are Triton's
    for recipes in (recipes_for(variant, "sm_90a", all_backends=True), recipes_for(wide, "sm_90a")):
        assert {recipe.language for recipe in recipes} == {"cuda", "triton"}
    assert {"append", "states"} <= {recipe.entry for recipe in recipes_for(variant, "sm_90a")}
    with pytest.raises(jitattn.JitAttnError, match=r"cuda: .*sm_75.*triton: .*sm_75"):
        recipes_for(variant, "sm_75")
    with pytest.raises(jitattn.JitAttnError, match="multiples of 8"):
        recipes_for(Variant("bfloat16", "bfloat16", 100, 100), "sm_90a")


def test_a_layer_does_not_get_a_backend_that_serves_only_its_decodes(pretend):
    pretend()
    cache, lengths = torch.zeros(1, 200, 1, 512, dtype=torch.bfloat16), torch.tensor([200], dtype=torch.int32)
    plain, with_alibi = {"cache_seqlens": lengths}, {"cache_seqlens": lengths, "alibi_slopes": torch.ones(1)}
    for tokens, families in ((1, ["sm90/decode"] * 2), (200, ["sm90/wide", "triton/attention"])):
        call = jitattn.flash_attn_with_kvcache, cache[:, :tokens], cache, cache
        assert [jitattn.explain(*call, **keywords).family for keywords in (plain, with_alibi)] == families
    assert jitattn.which_attn_to_use(1, 512, 1, None, torch.bfloat16, "auto", 16) == "cuda"
    without_softmax = Variant("bfloat16", "bfloat16", 512, 512, softmax=False)
    assert layer_refusal(Backend.CUDA, without_softmax, "sm_90a") == "sm90/wide does not take softmax=False"
