"""CUDA-graph mode, and plans that follow each other with no wait."""

import contextlib
import logging

import pytest
import torch

import jitattn
from jitattn.api.wrappers import alibi, plan
from jitattn.api.wrappers.memory import Memory
from jitattn.core import log
from tests.api.wrappers.batches import (
    DECODE,
    MLA,
    PAGED,
    RAGGED,
    Batch,
    flat,
    ints,
    latent_arguments,
    latent_batch,
    latent_inputs,
    packed,
    workspace,
)
from tests.api.wrappers.graphs import captured, refill
from tests.api.wrappers.marks import compiled, not_interpreted, on_gpu
from tests.api.wrappers.reference import verify
from tests.support.graphs import delay

# Servers capture with the shortest keys. Then one request takes nearly all the rows, and then there are fewer.
STEPS = (((4, 4), (4, 4), (4, 4)), ((1, 150), (11, 30), (0, 0)), ((2, 1), (0, 9), (3, 65)))
ROWS, KEYS, POOL = 12, 180, 20


def buffers(device, *sizes):
    return [torch.full((size,), -1, dtype=torch.int32, device=device) for size in sizes]


def for_graphs(kind, device="cpu", mask_bytes=64, **keywords):
    if kind == "decode":
        return DECODE(workspace(device), "NHD", True, False, *buffers(device, 4, POOL, 3))
    if kind == "ragged":
        return RAGGED(workspace(device), "NHD", True, *buffers(device, 4, 4), workspace(device, mask_bytes))
    return PAGED(
        workspace(device), "NHD", True, *buffers(device, 4, 4, POOL, 3), workspace(device, mask_bytes), **keywords
    )


def padded_inputs(batch, kind):
    return (
        (batch.q(ROWS), *batch.ragged(KEYS)) if kind == "ragged" else (batch.q(ROWS * (kind == "paged")), batch.cache())
    )


@pytest.mark.parametrize(
    ("kind", "feature"), [("ragged", "causal"), ("paged", "alibi"), ("paged", "mask"), ("decode", "scales")]
)
@not_interpreted
def test_a_replay_follows_each_new_plan(backend, monkeypatch, kind, feature):
    wrapper, replay = for_graphs(kind, backend.device), None
    settings = (
        {} if kind == "decode" else {"causal": True, "pos_encoding_mode": "ALIBI" if feature == "alibi" else "NONE"}
    )
    scales = {"k_scale": 0.5, "v_scale": 2.0} if feature == "scales" else {}
    for seed, lengths in enumerate(STEPS):
        lengths = tuple((1, keys) for _, keys in lengths) if kind == "decode" else lengths
        kv_dtype = torch.float8_e4m3fn if scales else None
        batch = Batch(lengths, backend.device, pool=POOL, seed=seed, kv_dtype=kv_dtype)
        masks = batch.random_masks() if feature == "mask" else None
        mask = {} if not masks else {"packed_custom_mask": packed(masks)} if seed == 2 else {"custom_mask": flat(masks)}
        batch.planned(kind, wrapper, **settings, **mask)
        if replay is None:
            inputs = padded_inputs(batch, kind)
            run = lambda inputs=inputs: wrapper.run(*inputs, return_lse=True, **scales)  # noqa: E731
            result, replay = captured(run, batch.device, monkeypatch)
        refill(inputs, padded_inputs(batch, kind))
        replay()
        verify(batch, result, masks=masks, **settings, **scales)


@not_interpreted
def test_a_replay_never_uses_the_mask_of_an_earlier_plan(backend, monkeypatch):
    batch = Batch(STEPS[0], backend.device, pool=POOL)
    masks, inputs = batch.random_masks(), padded_inputs(batch, "paged")
    wrapper = batch.planned("paged", for_graphs("paged", backend.device), custom_mask=flat(masks))
    out, replay = captured(lambda: wrapper.run(*inputs), backend.device, monkeypatch)
    batch.planned("paged", wrapper, causal=True)
    verify(batch, wrapper.run(*inputs), causal=True)
    with contextlib.suppress(IndexError):  # the torch backend raises on a CPU, where that takes no wait
        replay()
        assert out.isnan().all()
    batch.planned("paged", wrapper, custom_mask=flat(masks))
    replay()
    verify(batch, out, masks=masks)


def test_a_replay_of_mla(backend, monkeypatch):
    wrapper = MLA(workspace(backend.device), True, *buffers(backend.device, 3, 3, POOL, 2))
    first, second = (latent_batch(((1, a), (1, b)), backend.device, pool=POOL) for a, b in ((1, 1), (90, 17)))
    wrapper.plan(*latent_arguments(first))
    inputs = latent_inputs(first)
    result, replay = captured(lambda: wrapper.run(*inputs, return_lse=True), backend.device, monkeypatch)
    wrapper.plan(*latent_arguments(second))
    refill(inputs, latent_inputs(second))
    replay()
    verify(second, result, causal=True, sm_scale=0.04)


def test_the_callers_buffers_are_filled_and_may_be_the_arguments():
    given, batch = buffers("cpu", 4, 4, POOL, 3), Batch(STEPS[1])
    wrapper = PAGED(workspace(), "NHD", True, *given)
    with torch.inference_mode():
        batch.planned("paged", wrapper)
    tables = [batch.qo_indptr, batch.page_indptr, batch.indices, batch.last_page_len]
    assert [buffer[: len(table)].tolist() for buffer, table in zip(given, tables, strict=True)] == [
        table.tolist() for table in tables
    ]
    wrapper.plan(*given, 4, 2, 64, 16)
    verify(batch, wrapper.run(*batch.inputs("paged")))


@pytest.mark.parametrize(
    ("lengths", "settings", "complaint"),
    [
        (((4, 4), (4, 4)), {}, "2 requests, but CUDA-graph mode has fixed the batch size at 3"),
        (((4, 4), (4, 4), (5, 5)), {}, "13 rows of q, but CUDA-graph mode allows 12"),
        (((5, 5), (4, 4), (3, 3)), {}, "5 queries in a request, but CUDA-graph mode allows 4"),
        (((1, 301), (1, 1), (1, 1)), {}, "301 keys in a request, but CUDA-graph mode allows 300"),
        (((1, 300), (1, 17), (1, 1)), {}, "22 pages, but CUDA-graph mode allows 20, the size of paged_kv_indices_buf"),
        (((4, 130), (0, 0), (0, 0)), {"custom_mask": torch.ones(520, dtype=torch.bool)}, "65 bytes of packed mask"),
    ],
)
def test_a_plan_that_does_not_fit_raises_and_changes_nothing(lengths, settings, complaint):
    batch = Batch(STEPS[0])
    wrapper = batch.planned("paged", for_graphs("paged"), uniform_q_len=4, max_sequence_kv=300)
    with pytest.raises(ValueError, match=complaint):
        Batch(lengths, seed=1).planned("paged", wrapper, **settings)
    verify(batch, wrapper.run(*batch.inputs("paged")))


def test_bad_buffers():
    with pytest.raises(ValueError, match="paged_kv_indices_buffer has type NoneType"):
        DECODE(workspace(), use_cuda_graph=True)
    with pytest.raises(ValueError, match=r"kv_indptr_buf has dtype torch\.int64"):
        RAGGED(workspace(), "NHD", True, ints([0, 0]), ints([0, 0]).long())
    with pytest.raises(ValueError, match="different numbers of requests"):
        RAGGED(workspace(), "NHD", True, *buffers("cpu", 3, 4))
    with pytest.raises(ValueError, match="needs custom_mask_buf"):
        Batch(((1, 1),)).planned("ragged", RAGGED(workspace(), "NHD", True), custom_mask=torch.tensor([True]))


@contextlib.contextmanager
def as_if_capturing(wrapper, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(wrapper, "_on_gpu", True)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        patch.setattr(Memory, "is_capturing", lambda _: True)
        patch.setattr(plan, "eager_signature", lambda *_: None)
        yield


def test_a_capture_must_have_room_for_later_plans(monkeypatch):
    batch = Batch(STEPS[0])
    paged = batch.planned("paged", for_graphs("paged", max_total_num_rows=20))
    with as_if_capturing(paged, monkeypatch):
        with pytest.raises(ValueError, match="a later plan may have 20 rows"):
            paged.run(*batch.inputs("paged"))
        verify(batch, paged.run(batch.q(20), batch.cache()))
        with pytest.raises(RuntimeError, match="plan cannot be captured"):
            batch.planned("paged", paged)
    ragged = batch.planned("ragged", for_graphs("ragged"))
    with as_if_capturing(ragged, monkeypatch):
        ragged.run(batch.q(), *batch.ragged(100))
    Batch(STEPS[2]).planned("ragged", ragged)
    with pytest.raises(ValueError, match="180 entries by kv_indptr, but CUDA-graph mode allows 100"):
        Batch(STEPS[1]).planned("ragged", ragged)


def test_smaller_graphs_may_share_a_wrapper_with_the_largest(monkeypatch):
    wrapper = for_graphs("ragged")
    for lengths in (STEPS[1], STEPS[2]):
        batch = Batch(lengths)
        batch.planned("ragged", wrapper)
        with as_if_capturing(wrapper, monkeypatch):
            verify(batch, wrapper.run(*batch.inputs("ragged")))
    Batch(STEPS[1]).planned("ragged", wrapper)
    with pytest.raises(ValueError, match="181 entries by kv_indptr, but CUDA-graph mode allows 180"):
        Batch(((1, 181), (0, 0), (0, 0))).planned("ragged", wrapper)


@pytest.mark.parametrize(("name", "join"), [("custom_mask", flat), ("packed_custom_mask", packed)])
def test_a_mask_may_be_the_start_of_a_longer_buffer(name, join):
    batch = Batch(STEPS[0])
    masks = batch.random_masks()
    buffer = torch.cat((join(masks), join(masks).new_zeros(5000)))
    verify(batch, batch.run("paged", wrapper=for_graphs("paged"), **{name: buffer}), masks=masks)
    with pytest.raises(ValueError, match=f"{name} has 5 entries"):
        batch.planned("paged", for_graphs("paged"), **{name: buffer[:5]})


def test_slopes_made_in_a_capture_serve_no_other_run(monkeypatch):
    """On a GPU they hold nothing until that graph is replayed."""
    batch, settings = Batch(STEPS[0]), {"causal": True, "pos_encoding_mode": "ALIBI"}
    wrapper, inputs = batch.planned("paged", for_graphs("paged")), batch.inputs("paged")
    with as_if_capturing(wrapper, monkeypatch), monkeypatch.context() as patch:
        patch.setattr(alibi, "standard_slopes", lambda heads, _: torch.zeros(heads))
        wrapper.forward(*inputs, **settings)
    verify(batch, wrapper.forward(*inputs, **settings), **settings)


def test_a_setting_that_a_graph_cannot_follow_warns(monkeypatch, caplog):
    monkeypatch.setattr(log, "_said", set())
    batch = Batch(STEPS[0])
    wrapper = batch.planned("paged", for_graphs("paged"), causal=True)
    with as_if_capturing(wrapper, monkeypatch):
        wrapper.run(*batch.inputs("paged"))
    with caplog.at_level(logging.WARNING, "jitattn"):
        Batch(STEPS[1]).planned("paged", wrapper, causal=True)
        assert not caplog.text
        batch.planned("paged", wrapper, causal=True, custom_mask=flat(batch.random_masks()))
        assert "plan changed custom_mask" in caplog.text


def test_hooks_that_a_graph_cannot_follow_warn(monkeypatch, caplog):
    def hooks(slopes, width, block_mask):
        return {
            "score_mod": lambda score, b, h, q_idx, kv_idx: score * slopes[h],
            "mask_mod": lambda b, h, q_idx, kv_idx: q_idx - kv_idx < width,
            "block_mask": block_mask,
        }

    monkeypatch.setattr(log, "_said", set())
    batch, slopes = Batch(STEPS[0]), torch.ones(64)
    blocks, other_blocks = (jitattn.strided_block_mask(4096, local, 2, device="cpu") for local in (1, 2))
    wrapper = batch.planned("paged", for_graphs("paged"), causal=True, **hooks(slopes, 9, blocks))
    with as_if_capturing(wrapper, monkeypatch):
        wrapper.run(*batch.inputs("paged"))
    batch.planned("paged", wrapper, causal=True, **hooks(slopes.mul_(2), 9, blocks))
    assert not caplog.text
    for name, changed in {
        "score_mod": hooks(slopes.clone(), 9, blocks),
        "mask_mod": hooks(slopes, 10, blocks),
        "block_mask": hooks(slopes, 9, other_blocks),
    }.items():
        batch.planned("paged", wrapper, causal=True, **changed)
        assert f"plan changed {name} after" in caplog.text


@contextlib.contextmanager
def no_waits():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@compiled
@pytest.mark.parametrize("graph_mode", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_plans_run_ahead_of_the_gpu(backend, graph_mode, masked):
    """The host's tables are pinned, and spoilt as soon as `plan` returns."""
    wrapper = for_graphs("paged", "cuda") if graph_mode else PAGED(workspace("cuda"))
    batches = [Batch(lengths, "cuda", pool=POOL, seed=seed) for seed, lengths in enumerate(STEPS)]
    masks = [batch.random_masks() if masked else None for batch in batches]
    inputs = [padded_inputs(batch, "paged") if graph_mode else batch.inputs("paged") for batch in batches]

    def tables_of(batch, masks):
        given = batch.arguments("paged") | ({"custom_mask": flat(masks)} if masks else {})
        return {name: value.pin_memory() for name, value in given.items() if torch.is_tensor(value)}

    for is_warm in (False, False, True):  # the first rounds load kernels and fill torch's pools
        tables, results, reached = list(map(tables_of, batches, masks)), [], torch.cuda.Event()
        torch.cuda.synchronize()
        delay(200)
        reached.record()
        with no_waits() if is_warm else contextlib.nullcontext():
            for batch, given, tensors in zip(batches, tables, inputs, strict=True):
                results.append(batch.planned("paged", wrapper, causal=True, **given).run(*tensors, return_lse=True))
                for table in given.values():
                    table.zero_()
        assert not is_warm or not reached.query(), "the host waited for the GPU"
    for batch, result, each in zip(batches, results, masks, strict=True):
        verify(batch, result, causal=True, masks=each)


@on_gpu
def test_a_run_on_another_stream_outlives_the_next_plan(backend):
    first, second = Batch(STEPS[1], "cuda"), Batch(STEPS[2], "cuda")
    wrapper, inputs, side = first.planned("paged"), first.inputs("paged"), torch.cuda.Stream()
    wrapper.run(*inputs)
    first.planned("paged", wrapper)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        delay(50)
        out = wrapper.run(*inputs)
    for _ in range(4):
        second.planned("paged", wrapper)
    torch.cuda.synchronize()
    verify(first, out)


@on_gpu
def test_a_graph_of_an_ordinary_wrapper_keeps_its_plan(backend, monkeypatch):
    first, second = Batch(STEPS[1], "cuda"), Batch(STEPS[2], "cuda")
    wrapper, inputs = first.planned("paged"), first.inputs("paged")
    out, replay = captured(lambda: wrapper.run(*inputs), "cuda", monkeypatch)
    for _ in range(4):
        second.planned("paged", wrapper)
    replay()
    verify(first, out)


@on_gpu
def test_tables_on_the_device(backend):
    batch = Batch(device="cuda")
    tables = {name: value.cuda() for name, value in batch.arguments("paged").items() if torch.is_tensor(value)}
    verify(batch, batch.run("paged", **tables))


def test_a_block_mask_notices_a_plans_write_to_a_buffer(monkeypatch, caplog):
    monkeypatch.setattr(log, "_said", set())
    given, batch = buffers("cpu", 4, 4, POOL, 3), Batch(STEPS[0])
    block_mask = jitattn.create_block_mask(lambda b, h, q_idx, kv_idx: kv_idx < given[0][3], None, None, 32, 32)
    wrapper = batch.planned("paged", PAGED(workspace(), "NHD", True, *given), block_mask=block_mask)
    verify(batch, wrapper.run(*batch.inputs("paged")))
    assert "has changed since the mask was made" in caplog.text


def test_pages_that_overlap_their_buffer_are_refused():
    given, batch = buffers("cpu", 4, 4, POOL, 3), Batch(STEPS[0])
    wrapper = batch.planned("paged", PAGED(workspace(), "NHD", True, *given))
    with pytest.raises(ValueError, match="overlaps the buffer"):
        batch.planned("paged", wrapper, paged_kv_indices=given[2][1:])
    verify(batch, wrapper.run(*batch.inputs("paged")))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("by_launcher", [True, False])
def test_copies_keep_what_their_sources_held(device, by_launcher):
    """On a GPU they all wait in its queue, while the source changes. Devices that are not NVIDIA's go through torch."""
    source = torch.zeros(100_000, dtype=torch.int32)
    targets = torch.zeros(8, 4, len(source), dtype=torch.int32, device=device)
    memory = Memory(targets.device, fixed=False)
    memory._launcher_copies = by_launcher
    for step, (sent, copied, first, second) in enumerate(targets):
        if step % 4 == 0 and device == "cuda":
            torch.cuda.synchronize()  # so that the later steps reuse the pinned memory
            delay(20)
        memory.send(source.fill_(step + 1), sent, len(source) - 1)
        memory.send(sent, copied, 5)
        memory.write(ints([step, 1, 2]).numpy().tobytes(), first[:2], 0, 8, second[:1], 8, 4)
    wanted = [[step * (len(source) - 1), step * 5, step, 2] for step in range(1, 9)]
    assert targets.sum(2).tolist() == wanted


@on_gpu
def test_a_repeated_run_is_noticed_in_a_capture(backend):
    batch = Batch(STEPS[0], "cuda")
    wrapper, inputs = batch.planned("paged", for_graphs("paged", "cuda", max_total_num_rows=20)), batch.inputs("paged")
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        outs = [wrapper.run(*inputs) for _ in range(2)]
    torch.cuda.synchronize()
    verify(batch, outs[1])
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        outs[0].zero_()  # torch warns of an empty graph
        with pytest.raises(ValueError, match="a later plan may have 20 rows"):
            wrapper.run(*inputs)
