"""A call gets what was prepared for another only if all that that depends on is the same."""

import inspect
import logging

import pytest
import torch

import jitattn
from jitattn.api import flash
from jitattn.core.options import KEYWORDS, OPTIONS
from jitattn.dispatch import lookup
from jitattn.dispatch.spellings import NAMES
from tests.support.families import change
from tests.support.small_calls import FP8, appending, dense, ints, kvcache, misaligned, paged, randn, rotating, varlen

CHANGES = [
    (dense, {"softmax_scale": 0.0}),
    (dense, {"causal": True}),
    (dense, {"window_size": (2, -1)}),
    (dense, {"window_size": (-1, 1)}),
    (dense, {"attention_chunk": 3}),
    (dense, {"softcap": 2.0}),
    (dense, {"num_splits": 2}),
    (dense, {"sm_margin": 8}),
    (dense, {"return_attn_probs": True}),
    (dense, {"sinks": randn(4)}),
    (dense, {"q": randn(2, 6, 4, 64)}),
    (dense, {"q": randn(2, 4, 5, 64).transpose(1, 2)}),
    (dense, {"out": randn(2, 5, 4, 128)[..., :64]}),
    (dense, {"k": randn(2, 7, 2, 64, dtype=FP8), "v": randn(2, 7, 2, 64, dtype=FP8)}),
    (varlen, {"max_seqlen_q": 5}),
    (varlen, {"max_seqlen_k": 7}),
    (varlen, {"seqused_k": ints(1, 2)}),
    (kvcache, {"cache_seqlens": 4}),
    (kvcache, {"cache_leftpad": ints(1, 2)}),
    (paged, {"page_table": ints((3, 1, 8, 0, 0), (2, 7, 5, 4, 0))[:, :4]}),
    (rotating, {"rotary_interleaved": False}),
]


@pytest.mark.parametrize(("call", "changes"), CHANGES, ids=[f"{call.__name__}-{[*new]}" for call, new in CHANGES])
def test_calls_that_differ_in_one_argument_are_prepared_apart(call, changes, pretend):
    prepared = pretend()
    call()()
    first = prepared.copy()
    call(**changes)()
    second = prepared[len(first) :]
    assert second
    assert second != first
    call()()
    call(**changes)()
    assert prepared == first + second


def test_the_need_for_gradients_is_part_of_the_key(pretend):
    prepared = pretend()
    learning = dense(v=randn(2, 7, 2, 64).requires_grad_())
    for _ in range(2):
        assert not dense()().requires_grad
        assert learning().requires_grad
        with torch.no_grad():
            assert not learning().requires_grad
    assert len(prepared) == 2  # with the LSE that a backward pass needs, and without


def test_alignment_is_part_of_the_key_and_backends_get_what_their_problem_describes(pretend, monkeypatch):
    pretend("sm_80")
    seen = []

    def steps(problem):
        def step(operands):
            assert vars(operands).keys() - {"hooks"} == vars(problem.layouts).keys()
            seen.extend((getattr(operands, name), layout) for name, layout in vars(problem.layouts).items())

        return (step,)

    change(monkeypatch, "triton/attention", steps=steps)
    change(monkeypatch, "triton/append", steps=steps)
    q, scale = randn(2, 3, 4, 64), torch.ones(1)
    for call in (kvcache, rotating):
        call()()
        call(q=misaligned(q), out=misaligned(q), return_softmax_lse=True)()
        call(q=randn(2, 3, 4, 128)[..., ::2], cache_seqlens=4, k_descale=scale, sinks=randn(8)[::2])()
        call(q=randn(2, 3, 4, 68)[..., :64], qv=q, only_qv=True)()
    pages = randn(4, 4, 2, 64)
    varlen(k=pages, v=pages, page_table=ints((0, 1), (2, 3)))()
    assert seen
    for tensor, layout in seen:
        assert (tensor.shape, tensor.stride(), str(tensor.dtype)) == (*layout[:2], f"torch.{layout.dtype}")
        assert tensor.stride(-1) == 1
        assert tensor.data_ptr() % 16 == 0


@pytest.mark.parametrize(
    ("descale", "strides"),
    [(torch.ones(()), (0, 0)), (torch.ones(4)[::2], (0, 2)), (torch.ones(2, 1), (1, 0)), (torch.ones(2, 2).T, (1, 2))],
)
def test_a_descale_is_broadcast_in_its_layout(descale, strides, pretend):
    prepared = pretend()
    keys = randn(2, 7, 2, 64, dtype=FP8)
    dense(k=keys, v=keys, q_descale=descale, v_descale=descale)()
    layouts = prepared[0][1].layouts
    assert (layouts.q_descale, layouts.v_descale) == (None, ((2, 2), strides, "float32"))


def test_the_table_is_bounded_and_configure_empties_it(pretend, monkeypatch):
    prepared = pretend()
    monkeypatch.setattr(lookup, "MOST_PREPARED", 4)
    for margin in range(10):
        dense(sm_margin=margin)()
        assert 0 < len(lookup._prepared) <= 4
    jitattn.configure()
    dense(sm_margin=9)()
    assert len(prepared) == 11


@pytest.mark.parametrize("capturing", [False, True])
def test_a_missing_kernel_raises_before_the_append_runs(capturing, pretend, monkeypatch):
    def missing(problem):
        raise jitattn.JitAttnError("no compiler")

    pretend("sm_100a")
    change(monkeypatch, "triton/attention", steps=missing)
    change(monkeypatch, "triton/append", steps=lambda _: (pytest.fail,))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing)
    message = (
        "was not prewarmed before CUDA graph capture.*jitattn warmup.*no compiler" if capturing else "^no compiler"
    )
    with pytest.raises(jitattn.JitAttnError, match=message):
        appending()()


def test_the_debug_level_logs_every_call(caplog):
    call = dense(causal=True)
    jitattn.configure(log="debug")
    call(), call()
    lines = [record.getMessage() for record in caplog.records if record.levelno == logging.DEBUG]
    assert len(lines) == 2
    assert lines[0].startswith("bf16-d64-g2-causal on torch: q (2, 5, 4, 64), k (2, 7, 2, 64)")


@pytest.mark.parametrize(
    "function", [flash.flash_attn_func, flash.flash_attn_varlen_func, flash.flash_attn_with_kvcache]
)
def test_each_argument_reaches_its_option(function, monkeypatch):
    inert = {"pack_gqa", "deterministic", "scheduler_metadata", "keywords"}
    arguments = {name: torch.zeros(0) for name in inspect.signature(function).parameters.keys() - inert | KEYWORDS}
    window = arguments["window_size"] = object(), object()
    call = {}
    monkeypatch.setattr(flash, "dispatch", lambda given: call.update(given) or (None, None))
    monkeypatch.setattr(torch.Tensor, "__bool__", lambda _: True)
    function(**arguments)

    assert call.pop("dropout_seeds").shape == (2,)
    score_mod, (mask_mod,), block_mask = call.pop("hooks")
    names = NAMES[call.pop("entry", 0)] | (
        {"return_softmax_lse": "return_attn_probs"} if "return_attn_probs" in arguments else {}
    )
    assert call.keys() <= OPTIONS.keys()
    received = {names[name]: id(value) for name, value in call.items()}
    received |= {"score_mod": id(score_mod), "mask_mod": id(mask_mod), "block_mask": id(block_mask)}
    del arguments["window_size"]
    assert received == {name: id(value) for name, value in arguments.items()} | {
        "window_size[0]": id(window[0]),
        "window_size[1]": id(window[1]),
    }
