"""A call gets a remembered plan only if all that the plan depends on is the same."""

import inspect
import logging

import pytest
import torch

import jitattn
from jitattn.api import dispatch, flash
from jitattn.api.call import KVCACHE, PLAIN, Options, Tensors, argument_name
from jitattn.backends import triton
from jitattn.problem import Operands
from tests.api.calls import FP8, appending, dense, ints, kvcache, misaligned, paged, randn, rotating, varlen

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
def test_calls_that_differ_in_one_argument_get_their_own_plans(call, changes, pretend):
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
    assert len(prepared) == 1


def test_alignment_is_part_of_the_key_and_backends_get_what_their_problem_describes(pretend, monkeypatch):
    pretend("sm_80")
    seen = []

    def prepare(problem):
        return lambda operands, *_: seen.extend(zip(operands, problem.layouts, strict=True))

    monkeypatch.setattr(triton, "prepare", prepare)
    monkeypatch.setattr(triton, "prepare_append", lambda problem: lambda *operands: prepare(problem)(operands))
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
        assert (tensor is None) == (layout is None)
        if layout is not None:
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
    monkeypatch.setattr(dispatch, "MOST_PLANS", 4)
    for margin in range(10):
        dense(sm_margin=margin)()
        assert 0 < len(dispatch._plans()) <= 4
    jitattn.configure()
    dense(sm_margin=9)()
    assert len(prepared) == 11


@pytest.mark.parametrize("capturing", [False, True])
def test_a_missing_kernel_raises_before_the_append_runs(capturing, pretend, monkeypatch):
    def missing(problem):
        raise jitattn.JitAttnError("no compiler")

    pretend("sm_80")
    monkeypatch.setattr(triton, "prepare", missing)
    monkeypatch.setattr(triton, "prepare_append", lambda _: pytest.fail)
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
    ("function", "entry"),
    [(flash.flash_attn_func, PLAIN), (flash.flash_attn_varlen_func, PLAIN), (flash.flash_attn_with_kvcache, KVCACHE)],
)
def test_each_argument_lands_in_the_field_of_its_name(function, entry, monkeypatch):
    """The entry points fill the fields by position."""
    names = inspect.signature(function).parameters.keys() - {"keywords"}
    arguments = {name: torch.zeros(0) for name in names} | {"window_size": (torch.zeros(0), torch.zeros(0))}
    fields = {}

    def record(tensors, options, extension):
        fields.update(Tensors(*tensors)._asdict() | Options(*options)._asdict())
        fields.update({name: getattr(extension, name) for name in ("score_mod", "softmax", "block_mask")})
        (fields["mask_mod"],) = extension.mask_mods
        return None, None

    monkeypatch.setattr(flash, "dispatch", record)
    monkeypatch.setattr(torch.Tensor, "__bool__", lambda _: True)
    function(**arguments)
    arguments["window_left"], arguments["window_right"] = arguments["window_size"]
    arguments["wants_lse"] = arguments.get("return_softmax_lse", arguments.get("return_attn_probs"))
    defaults = Tensors._field_defaults | Options._field_defaults | {"entry": entry}
    assert Tensors._fields[: len(Operands._fields)] == Operands._fields
    for field, value in fields.items():
        assert value is arguments.get(argument_name(field, entry), defaults.get(field)), field
