"""Runs another library on a CPU: its own Python, with plain torch in place of its compiled kernels alone.

That checks the adapter against the library's real signatures and checks. It says nothing of the real kernels.
"""

import functools
import math
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from jitattn.core.problem import Device
from jitattn.dispatch import describe
from jitattn.families.peers import flash_builds
from tests.families.peers import plain_flash
from tests.support.families import change, family


def pretend_hopper(patch):
    patch.setattr(describe, "device_of", lambda _: Device("cuda", 0, "sm_90a", 132))
    change(patch, "cuda/append", steps=family("torch/append").steps)


def install(name, monkeypatch):
    pretend_hopper(monkeypatch)
    {"flash_attn": _flash_attn, "flashinfer": _flashinfer, "xformers": _xformers}[name](monkeypatch)


def _flash_attn(monkeypatch):
    """`fa3-fwd` where it is installed, and else the plain build whole."""
    build = flash_builds.installed()
    if getattr(build, "name", "") == "fa3_fwd_interface":
        _register_fa3_fwd(build.module)
    else:
        build = flash_builds.described("plain_flash", plain_flash, None)
    monkeypatch.setattr(flash_builds, "find", lambda: build)


@functools.cache
def _register_fa3_fwd(interface):
    arguments = torch.ops.fa3_fwd.fwd.default._schema.arguments
    renamed = {"q_v": "qv", "kv_batch_idx": "cache_batch_idx", "leftpad_k": "cache_leftpad", "is_causal": "causal"}
    unused = "k_new v_new out cu_seqlens_k_new rotary_cos rotary_sin seqlens_rotary scheduler_metadata pack_gqa"

    def fwd(*values):
        given = (*values, *(argument.default_value for argument in arguments[len(values) :]))
        named = {renamed.get(each.name, each.name): value for each, value in zip(arguments, given, strict=True)}
        assert all(named.pop(name) is None for name in unused.split())
        del named["is_rotary_interleaved"]
        named["window_size"] = named.pop("window_size_left"), named.pop("window_size_right")
        return *plain_flash.forward(**named), torch.empty(0), torch.empty(0)

    torch.library.register_kernel("fa3_fwd::fwd", "cpu", fwd)
    interface._flash_attn_forward.register_kernel("cpu")(interface._flash_attn_forward._init_fn)


def _flashinfer(monkeypatch):
    prefill = pytest.importorskip("flashinfer.prefill")
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *shape, pin_memory=False, **named: empty(*shape, **named))
    for name in ("device", "Event", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    kernels = SimpleNamespace(plan=lambda *_: (), paged_run=_paged_run)
    monkeypatch.setattr(prefill, "get_batch_prefill_module", lambda *_, **__: kernels)


def _paged_run(*arguments):
    q, k, v, q_offsets, page_offsets, pages, in_last_page, out, lse, mask_mode, layout, left = arguments[3:15]
    softcap, scale = arguments[22:24]
    assert layout == 0 and k.stride() == v.stride()
    assert {each.dtype for each in (q_offsets, page_offsets, pages, in_last_page)} == {torch.int32}
    for (start, stop), (first, last), rest in zip(
        pairwise(q_offsets), pairwise(page_offsets), in_last_page, strict=True
    ):
        count = (last - first - 1) * k.shape[1] + rest
        assert rest > 0 and stop > start and (count >= stop - start or not mask_mode)
        keys, values = (each.float()[pages[first:last]].flatten(0, 1)[:count] for each in (k, v))
        window = (left, 0 if mask_mode else -1)
        rows, natural = plain_flash.attend(q[start:stop], keys, values, scale, window, 0, softcap, masked=-5e4)
        out[start:stop] = rows
        if lse is not None:
            lse[start:stop] = natural / math.log(2)


def _xformers(monkeypatch):
    operator = pytest.importorskip("xformers.ops.fmha.flash").FwOp
    monkeypatch.setattr("xformers.ops.fmha.common._built_with_cuda", True)
    objections = operator.not_supported_reasons

    def objections_on_a_gpu(inputs):
        return [text for text in objections(inputs) if not text.startswith(("device=cpu", "bf16 is only"))]

    monkeypatch.setattr(operator, "not_supported_reasons", objections_on_a_gpu)
    monkeypatch.setattr(operator, "OPERATOR", _flash_fwd)


def _flash_fwd(q, k, v, q_offsets, k_offsets, used, most_q, most_k, dropout, scale, causal, **named):
    assert not dropout and named["block_tables"] is None
    out, lse = plain_flash.forward(
        q, k, v, qv=None, cu_seqlens_q=q_offsets, cu_seqlens_k=k_offsets, seqused_k=used, max_seqlen_q=most_q,
        max_seqlen_k=most_k, softmax_scale=scale, causal=causal, attention_chunk=0, softcap=0.0, num_splits=1,
        window_size=(named["window_left"], named["window_right"]), sm_margin=0,
    )  # fmt: skip
    return out, lse.masked_fill(lse == -torch.inf, torch.inf), None
