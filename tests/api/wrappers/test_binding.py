"""The tvm-ffi functions. Many of these cases are ones that FlashInfer's own binding for Hopper gets wrong."""

import ctypes
import mmap

import numpy as np
import pytest
import torch
import tvm_ffi

from tests.api.wrappers.batches import Batch, ints, offsets, packed, workspace
from tests.api.wrappers.dlpack import RUN, Caller, Offset, call_as_from_c
from tests.api.wrappers.graphs import captured, refill
from tests.api.wrappers.marks import compiled, not_interpreted, skip_unserved
from tests.api.wrappers.reference import verify
from tests.api.wrappers.test_graphs import POOL, ROWS, STEPS
from tests.support.families import change
from tests.support.graphs import delay

both_kinds = pytest.mark.parametrize("kind", ["ragged", "paged"])


@both_kinds
@pytest.mark.parametrize("layout", ["NHD", "HND"])
@not_interpreted
def test_each_size_is_read_from_its_own_axis(backend, lengths, kind, layout):
    batch = Batch(lengths, backend.device, layout=layout)
    verify(batch, Caller(batch, kind).plan().run(mask=1), causal=True)


@both_kinds
@not_interpreted
def test_rope_and_its_offsets_are_applied(backend, lengths, kind):
    skip_unserved(backend, "ROPE_LLAMA")
    batch = Batch(lengths, backend.device)
    given = {
        "q_rope_offset": ints(range(500, 500 + 3 * sum(batch.queries), 3), batch.device),
        "k_rope_offset": ints(range(450, 450 + len(lengths)), batch.device),
    }
    caller, settings = Caller(batch, kind).plan(), {"sm_scale": 0.2, "causal": True}
    rope = {"pos_encoding_mode": "ROPE_LLAMA", "rope_scale": 4.0, "rope_theta": 500.0}
    verify(batch, caller.run(0.2, 1 / 4, 1 / 500, mask=1, encoding=1, **given), **settings, **rope, **given)
    verify(batch, caller.run(0.2, 1 / 4, 1 / 500, mask=1, **given), **settings)


@pytest.mark.parametrize("causal", [False, True])
def test_alibi_is_applied(causal):
    batch = Batch()
    caller, slopes = Caller(batch, "paged").plan(), batch.normal(4) / 8
    settings = {"pos_encoding_mode": "ALIBI", "causal": causal}
    verify(batch, caller.run(mask=int(causal), encoding=2), **settings)
    result = caller.run(None, None, slopes, 0.0, 0.125, 1.0, 1e-4, mask=int(causal), encoding=2)
    verify(batch, result, slopes=slopes, **settings)


def test_pages_are_addressed_by_all_four_strides(backend, lengths):
    batch = Batch(lengths, backend.device)
    pool = torch.full((3, batch.pool, 2, 20, 5, 72), torch.nan, dtype=batch.dtype, device=batch.device)
    cache = pool[1, :, :, 2:18, 1::2, 8:].copy_(batch.cache())
    verify(batch, Caller(batch, "paged").plan().run(mask=1, cache=cache), causal=True)


def test_strides_keep_64_bits_and_the_last_is_read():
    batch = Batch(((2, 2),))
    caller, apart = Caller(batch, "ragged").plan(), 2**31 + 64
    memory = mmap.mmap(-1, 2 * apart + 4096, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)  # only two pages are touched
    k = torch.frombuffer(memory, dtype=batch.dtype).as_strided((2, 2, 64), (apart, 64, 1)).copy_(caller.running["k"])
    verify(batch, caller.run(k=k, v=caller.running["v"].repeat_interleave(2, -1)[..., ::2]))


def test_lse_is_optional_and_may_be_strided():
    batch = Batch()
    caller = Caller(batch, "ragged").plan()
    verify(batch, caller.run(lse=None)[0])
    verify(batch, caller.run(lse=torch.empty(4, 21).T))


def test_the_plans_lengths_rule():
    batch = Batch()
    caller = Caller(batch, "paged").plan()
    verify(
        batch, caller.run(**{name: caller.running[name] * 0 for name in ("qo_indptr", "kv_indptr", "last_page_len")})
    )


@not_interpreted
def test_each_run_takes_the_kernel_for_its_own_arguments(backend, lengths):
    caller = Caller(Batch(lengths, backend.device), "paged").plan(causal=True)
    for dtype, mask, window in ((torch.float16, 0, -1), (torch.float16, 1, 3), (torch.bfloat16, 1, -1)):
        batch = Batch(lengths, backend.device, dtype=dtype)
        result = Caller(batch, "paged").run(plan_info=caller.running["plan_info"], mask=mask, window_left=window)
        verify(batch, result, causal=bool(mask), window_left=window)


@both_kinds
@not_interpreted
def test_a_custom_mask(backend, lengths, kind):
    batch = Batch(lengths, backend.device)
    masks = batch.random_masks()
    parts = [torch.cat((packed([mask]), workspace(size=3).zero_())) for mask in masks]  # mask_indptr is what counts
    given = torch.cat(parts).to(batch.device), offsets(map(len, parts)).to(batch.device)
    verify(batch, Caller(batch, kind).plan(causal=True).run(*given, None, 0.0, 0.125, 1.0, 1e-4, mask=2), masks=masks)


def test_each_list_of_extras():
    batch = Batch()
    caller = Caller(batch, "ragged").plan()
    verify(batch, caller.run(0.3), sm_scale=0.3)
    verify(batch, caller.run(1.5, 0.3), logits_soft_cap=1.5, sm_scale=0.3)
    verify(batch, caller.run(None, None, None, 1.5, 0.3, 1.0, 1e-4), logits_soft_cap=1.5, sm_scale=0.3)


def test_any_workspace_integer_type_and_size_of_output():
    batch = Batch(dtype=torch.float32)
    caller = Caller(batch, "paged", size=0)
    tables = {name: caller.planning[name].long() for name in ("qo_indptr", "kv_indptr", "kv_len_arr")}
    verify(batch, caller.plan(float_workspace=torch.empty(2, 3), **tables).run())


@both_kinds
@pytest.mark.parametrize("form", [tvm_ffi.Shape, list])
def test_the_keys_may_be_a_tuple_of_ints_as_in_tvm(kind, form):
    batch = Batch(layout="HND" if kind == "paged" else "NHD")
    caller = Caller(batch, kind).plan(kv_len_arr=form(batch.keys))
    result = caller.run(0.1, 1.0, 1e-4, plan_info=form(list(caller.running["plan_info"])), mask=1)
    verify(batch, result, causal=True, sm_scale=0.1)


def with_offsets(arguments):
    return {name: Offset(value) if torch.is_tensor(value) else value for name, value in arguments.items()}


@both_kinds
@not_interpreted
def test_byte_offsets_and_null_strides(backend, lengths, kind):
    batch = Batch(lengths, backend.device)
    caller = Caller(batch, kind)
    caller.plan(**with_offsets(caller.planning)).run(**with_offsets(caller.running | {"mask": 1}))
    verify(batch, (caller.running["o"], caller.running["lse"]), causal=True)


def test_tensors_from_c_that_nothing_owns():
    batch = Batch()
    caller = Caller(batch, "paged").plan()
    call_as_from_c(RUN["paged"], *with_offsets(caller.running).values(), None)
    verify(batch, (caller.running["o"], caller.running["lse"]))


def test_nothing_is_copied(monkeypatch):
    seen = []
    change(monkeypatch, "torch/attention", steps=lambda _: (seen.append,))
    caller = Caller(Batch(layout="HND"), "paged").plan()
    caller.run(stream=ctypes.c_void_p(0))
    given, (operands,) = caller.running, seen
    wanted = given["q"], given["cache"][:, 0], given["cache"][:, 1], given["o"], given["indices"]
    assert [getattr(operands, name).data_ptr() for name in ("q", "k", "v", "out", "page_table")] == [
        each.data_ptr() for each in wanted
    ]


@not_interpreted
def test_a_replay_follows_each_new_plan(backend, monkeypatch):
    callers = [Caller(Batch(lengths, backend.device, pool=POOL), "paged", rows=ROWS) for lengths in STEPS]
    first, indices = callers[0].plan(), torch.zeros(POOL, dtype=torch.int32, device=backend.device)
    plan_info = list(first.running["plan_info"])

    def run():
        # tvm-ffi's own tensors, since CuPy's export makes streams wait, which a capture forbids.
        stream = torch.cuda.current_stream().cuda_stream if backend.device == "cuda" else None
        RUN["paged"](*(first.running | {"indices": indices, "mask": 1}).values(), stream)
        return first.running["o"], first.running["lse"]

    result, replay = captured(run, backend.device, monkeypatch)
    for caller in callers[1:]:
        assert list(caller.plan(int_workspace=first.planning["int_workspace"]).running["plan_info"]) == plan_info
        targets = first.running["q"], first.running["cache"], indices[: len(caller.batch.indices)]
        refill(targets, (caller.running[name] for name in ("q", "cache", "indices")))
        replay()
        verify(caller.batch, result, causal=True)


@compiled
def test_work_goes_to_the_stream_that_is_passed(backend):
    batch, stream = Batch(device="cuda"), torch.cuda.Stream()
    caller = Caller(batch, "paged")
    caller.plan(stream.cuda_stream).run(stream=stream.cuda_stream)
    torch.cuda.synchronize()
    q = caller.running["q"].clone()
    caller.running["q"].zero_()
    caller.running["o"].zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        delay(200)
        caller.running["q"].copy_(q)
    result = caller.plan(stream.cuda_stream).run(stream=ctypes.c_void_p(stream.cuda_stream))
    assert not stream.query()
    stream.synchronize()
    verify(batch, result)


@compiled
def test_cupy_with_its_own_memory_and_stream(backend):
    cupy, batch = pytest.importorskip("cupy"), Batch()
    caller, stream = Caller(batch, "paged"), cupy.cuda.Stream(non_blocking=True)
    with stream:
        arrays = {name: cupy.asarray(each.numpy()) for name, each in caller.running.items() if torch.is_tensor(each)}
        out, lse = caller.plan(stream.ptr, int_workspace=arrays["int_workspace"]).run(stream=stream.ptr, **arrays)
        verify(batch, (torch.from_numpy(out.get()), torch.from_numpy(lse.get())))


LENGTHS = ((3, 20), (2, 16))
BAD_PLANS = [
    ({"qo_indptr": ints([0, 5, 3])}, "qo_indptr falls"),
    ({"kv_indptr": ints([0, 2, 1])}, "kv_indptr falls"),
    ({"kv_len_arr": ints([20, -1])}, r"kv_len_arr\[1\] is -1"),
    ({"kv_len_arr": ints([33, 1])}, r"kv_len_arr\[0\] is 33"),
    ({"kv_len_arr": torch.tensor([20.0, 16])}, "kv_len_arr has dtype"),
    ({"kv_len_arr": [20, 15.5]}, "kv_len_arr holds a float"),
    ({"kv_len_arr": []}, r"kv_len_arr has shape \(0,\)"),
    ({"batch_size": 3}, "qo_indptr has shape"),
    ({"total_num_rows": 4}, "total_num_rows is 4"),
    ({"num_qo_heads": 5}, "num_qo_heads is 5"),
    ({"int_workspace": None}, "int_workspace_buffer has type NoneType"),
]
BAD_RUNS = [
    ({"plan_info": None}, "Call plan first"),
    ({"plan_info": (0,)}, "Call plan first"),
    ({"mask": 4}, "mask_mode_code is 4"),
    ({"mask": -1}, "mask_mode_code is -1"),
    ({"mask": 2}, "packed_custom_mask and mask_indptr"),
    ({"encoding": 3}, "pos_encoding_mode_code is 3"),
    ({"layout": 2}, "layout is 2"),
    ({"layout": 1}, "Check the layout"),
    ({"qo_indptr": ints([0, 5])}, "qo_indptr has shape"),
    ({"last_page_len": ints([4])}, "paged_kv_last_page_len has shape"),
    ({"indices": ints([0, 1])}, "paged_kv_indices has 2 entries"),
    ({"indices": torch.tensor([0, 1, 2])}, "paged_kv_indices has dtype torch.int64"),
    ({"q": torch.zeros(5, 4, 32).half()}, r"q has shape \(5, 4, 32\)"),
    ({"q": torch.zeros(5, 4, 64).double()}, "dtype of q is torch.float64"),
    ({"q": np.zeros((5, 4, 64), np.float16)[::-1]}, "q has strides .* none may be negative"),
    ({"cache": torch.zeros(6, 2, 16, 2, 128).half()[..., ::2]}, "its last stride must be 1"),
    ({"o": torch.zeros(5, 4, 64)}, "o has dtype torch.float32"),
    ({"o": None}, "o has type NoneType"),
    ({"lse": torch.zeros(5, 4).half()}, "lse has dtype torch.float16"),
    ({"lse": torch.zeros(4, 5)}, r"lse has shape \(4, 5\)"),
    ({"lse": torch.zeros(4).expand(5, 4)}, "lse has strides"),
    ({"encoding": 1, "q_rope_offset": ints([0, 1])}, "q_rope_offset has shape"),
    ({"stream": "default"}, "cuda_stream is 'default'"),
]


@pytest.mark.parametrize(("changes", "complaint"), BAD_PLANS, ids=[case[1] for case in BAD_PLANS])
def test_a_bad_plan_leaves_the_earlier_one(changes, complaint):
    caller = Caller(Batch(LENGTHS), "paged").plan()
    with pytest.raises((TypeError, ValueError), match=complaint):
        caller.plan(**changes)
    verify(caller.batch, caller.run())


@pytest.mark.parametrize(("changes", "complaint"), BAD_RUNS, ids=[case[1] for case in BAD_RUNS])
def test_a_bad_run_writes_nothing(changes, complaint):
    caller = Caller(Batch(LENGTHS), "paged").plan()
    with pytest.raises((TypeError, ValueError), match=complaint):
        caller.run(**changes)
    assert caller.running["o"].isnan().all()


def test_other_mistakes():
    caller = Caller(Batch(LENGTHS), "paged").plan()
    with pytest.raises(NotImplementedError, match="mask_mode_code is 3"):
        caller.run(mask=3)
    with pytest.raises(TypeError, match="5 arguments after window_left"):
        caller.run(1.0, 1.0, 1.0, 1.0)
    with pytest.raises(ValueError, match="packed_custom_mask has 11 bytes, but the plan's lengths call for 12"):
        caller.run(workspace(size=11), ints([0, 8, 12]), None, 0.0, 1.0, 1.0, 1.0, mask=2)
    with pytest.raises(ValueError, match="The plan is for pages of 16 tokens"):
        Caller(caller.batch, "ragged").run(plan_info=caller.running["plan_info"])
    stale = caller.running["plan_info"]
    with pytest.raises(ValueError, match="not that of the latest plan"):
        caller.plan().run(plan_info=stale)
