"""A call gives the same launches, or the same error, whatever earlier calls have left behind."""

import functools
import math
import random
import zlib

import pytest
import torch

import jitattn
from jitattn import store
from jitattn.compiler.recipe import Artifact
from jitattn.core.problem import Device
from jitattn.dispatch import describe, layers
from jitattn.runtime import kernel, launcher
from tests.support.small_calls import FP8, dense, ints, randn, varlen

LAYERS, STEPS = 20, 30


@pytest.fixture
def outcome(monkeypatch):
    """`outcome(call)` gives its error, or its results and what the launcher got. Tensors are told by their names."""
    launched, noted, note = [], [], launcher.note

    @functools.cache
    def obtain(recipe):
        return Artifact.of(recipe, key="", compiler="", cuda_major=12, binary=recipe.name.encode())

    def noting(*values):
        noted[:] = values
        return note(*values)

    def relaunch(_, launches, places, *made):
        launched.append((launches, [[*noted, *made][place] for place in places]))
        return True

    monkeypatch.setattr(store, "obtain", obtain)
    monkeypatch.setattr(kernel, "_loaded", {})
    monkeypatch.setattr(launcher, "load", lambda binary, *_: zlib.crc32(binary))
    monkeypatch.setattr(launcher, "launch", lambda launches, *tensors: launched.append((launches, tensors)))
    monkeypatch.setattr(launcher, "note", noting)
    monkeypatch.setattr(launcher, "relaunch", relaunch)

    def outcome(call):
        launched.clear()
        try:
            results = call()
        except (TypeError, ValueError) as error:
            return repr(error)
        results = results[:2] if isinstance(results, tuple) else (results,)
        names = {id(each): name for name, each in (*enumerate(results), *call.keywords.items())}

        def told(tensors):
            return [(names.get(id(each)), each.shape, each.stride(), each.dtype) for each in tensors]

        return told(results), [(launches, told(tensors)) for launches, tensors in launched]

    return outcome


def draw(layer, step):
    """One generator gives what a layer keeps, and the other sizes and faults."""
    kind, kv_heads = layer.choice(["dense", "ragged", "paged", "mixed", "cache"]), layer.choice([1, 2])
    heads, dim, kv_dtype = kv_heads * layer.choice([1, 8]), layer.choice([64, 128]), layer.choice([FP8, None, None])
    batch, queries, keys = step.choice([1, 2, 3, 9]), step.choice([0, 1, 1, 1, 4, 70]), step.choice([1, 90, 300, 2000])
    is_faulty, page_size = step.random() < 0.3, step.choice([16, 16, 16, 24])

    def tensor(*shape, dtype=None):
        fault = step.randrange(24) if is_faulty else None
        shape = [size + (fault == axis) for axis, size in enumerate(shape)]
        padding, start, stride = layer.choice([0, 0, 16]) + 4 * (fault == 4), int(fault == 5), 1 + (fault == 6)
        stored = (*shape[:-1], shape[-1] * stride + padding)
        flat = torch.empty(math.prod(stored) + start, dtype=torch.int64 if fault == 7 else dtype or torch.bfloat16)
        if not flat.is_floating_point():  # the torch backend reads the indices of a call that no kernel serves
            flat.zero_()
        made = flat[start:].view(stored)[..., : shape[-1] * stride : stride]
        return made.numpy() if fault == 8 and made.dtype == torch.int32 and len(shape) == 2 else made

    def bound(size):
        return step.choice([size, -1, True, None, 2**40]) if is_faulty else size

    index, is_cached = functools.partial(tensor, dtype=torch.int32), kind in ("paged", "cache")
    rows = (batch - 1 + queries,) if kind in ("ragged", "mixed") else (batch, queries)
    slots = {"ragged": (batch * keys,), "paged": (9, page_size), "mixed": (9, page_size)}.get(kind, (batch, keys))
    given = {"q": tensor(*rows, heads, dim), "causal": layer.random() < 0.7, "num_splits": layer.choice([0, 0, 1])}
    given |= {name + "_cache" * is_cached: tensor(*slots, kv_heads, dim, dtype=kv_dtype) for name in "kv"}
    optional = {
        "out": lambda: tensor(*rows, heads, dim),
        "sinks": lambda: tensor(heads),
        "k_descale": lambda: tensor(batch, kv_heads, dtype=torch.float32),
        "window_size": lambda: (64, 0),
        "softmax_scale": lambda: step.choice([0.1, 0.2, -0.1, *[math.inf, math.nan] * is_faulty]),
        "return_attn_probs" if kind == "dense" else "return_softmax_lse": lambda: True,
    }
    given |= {name: make() for name, make in optional.items() if layer.random() < 0.3}
    if kind == "dense":
        return functools.partial(jitattn.flash_attn_func, **given)
    given["max_seqlen_k"] = bound(keys)
    if kind in ("paged", "mixed"):
        given["page_table"] = index(batch, -(-keys // page_size))
    if not is_cached:
        given |= {"cu_seqlens_k": index(batch + 1)} if kind == "ragged" else {"seqused_k": index(batch)}
        given |= {"cu_seqlens_q": index(batch + 1), "max_seqlen_q": bound(queries)}
        return functools.partial(jitattn.flash_attn_varlen_func, **given)
    given["cache_seqlens"] = index(batch) if layer.random() < 0.7 else bound(keys // 2)
    if layer.random() < 0.5:
        given |= {name: tensor(*rows, kv_heads, dim, dtype=kv_dtype) for name in "kv"}
        given |= {name: tensor(keys, 16) for name in ("rotary_cos", "rotary_sin")} if layer.random() < 0.5 else {}
    return functools.partial(jitattn.flash_attn_with_kvcache, **given)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80", "sm_100a"])
def test_a_known_layer_and_a_repeated_call_give_what_a_first_call_does(arch, outcome, monkeypatch):
    monkeypatch.setattr(describe, "device_of", lambda _: Device("cuda", 0, arch, 132))
    for layer in range(LAYERS):
        calls = [draw(random.Random(f"{arch} {layer}"), random.Random(f"{layer} {step}")) for step in range(STEPS)]
        as_first = [jitattn.configure() or outcome(call) for call in calls]
        for call, wanted in zip(calls, as_first, strict=True):
            assert [outcome(call) for _ in range(3)] == [wanted] * 3


def test_new_sizes_make_no_new_layer(pretend):
    prepared = pretend()
    for batch in range(2, 9):
        starts, tokens = ints(*range(batch + 1)), 10 * batch
        tensors = {"q": randn(tokens, 4, 64), "k": randn(tokens, 2, 64), "v": randn(tokens, 2, 64)}
        varlen(**tensors, cu_seqlens_q=starts, cu_seqlens_k=starts, max_seqlen_q=batch, max_seqlen_k=tokens)()
    assert (len(prepared), len(layers._layers)) == (7, 1)


def test_a_new_scale_makes_no_new_layer_and_is_checked(pretend):
    prepared, scales = pretend(), [0.1, 0.2, -0.3]
    for scale in scales:
        dense(softmax_scale=scale)()
    assert ([problem.softmax_scale for _, problem in prepared], len(layers._layers)) == (scales, 1)
    with pytest.raises(ValueError, match="softmax_scale is inf"):
        dense(softmax_scale=math.inf)()


def test_a_layer_keeps_few_memos(pretend):
    pretend()
    for tokens in range(2, 3 * layers._MOST_MEMOS):
        dense(q=randn(2, tokens, 4, 64))()
        (layer,) = layers._layers.values()
        assert 0 < len(layer._memos) <= layers._MOST_MEMOS


def test_a_hook_s_moving_number_makes_no_new_layer(pretend):
    prepared = pretend()
    for offset in range(5, 10):
        dense(mask_mod=lambda b, h, q_idx, kv_idx, offset=offset: kv_idx <= q_idx + offset)()
    assert ([problem.numbers for _, problem in prepared], len(layers._layers)) == ([(n,) for n in range(5, 10)], 1)


def test_the_table_of_layers_is_bounded(pretend, monkeypatch):
    pretend()
    monkeypatch.setattr(layers, "MOST_LAYERS", 4)
    for margin in range(10):
        dense(sm_margin=margin)()
        assert 0 < len(layers._layers) <= 4


def test_a_repeated_call_still_notices_gradients_explain_and_settings(outcome, monkeypatch):
    monkeypatch.setattr(describe, "device_of", lambda _: Device("cuda", 0, "sm_90a", 132))
    jitattn.configure()
    call = dense()
    *_, on_cuda = (outcome(call) for _ in range(3))
    assert dense(v=randn(2, 7, 2, 64).requires_grad_())().requires_grad
    assert jitattn.explain(call).family == "sm90/prefill"
    monkeypatch.setattr(launcher, "relaunch", lambda *_: False)
    assert outcome(call) == on_cuda
    jitattn.configure(backend="triton")
    assert outcome(call) != on_cuda
