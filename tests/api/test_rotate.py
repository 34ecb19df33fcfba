from unittest import mock

import pytest
import torch

import jitattn
from jitattn.api.rotate import Rotation, rotate_and_scatter
from jitattn.core.variant import Variant
from jitattn.families.registry import recipes_for
from jitattn.families.torch.scatter import quantised, scatter
from jitattn.runtime import kernel
from tests.api.test_scatter import FP8, assert_same_bytes, drawn
from tests.support.backends import EMULATED_CUDA, EMULATED_SM80, ON_GPU, TORCH, on

EMULATED = EMULATED_CUDA, EMULATED_SM80
on_each_backend = on(TORCH, *EMULATED, *ON_GPU)


def rotation_of(tokens, channels, interleaved, dtype=torch.bfloat16, device="cpu"):
    """The two channels of a pair have entries of their own, and the rows lie apart."""
    tables = drawn(1, tokens, 3, channels, dtype=dtype, device=device).clamp(-1, 1)
    return Rotation(tables[:, :, 0], tables[0, :, 2], interleaved)


def rotated(heads, rotation):
    """In float64, where the products and their sum are exact."""
    channels, heads = rotation.cos.shape[-1], heads.cpu()
    cos, sin = (table.cpu().double().reshape(-1, 1, channels)[: len(heads)] for table in rotation[:2])
    x = heads.double()
    result = x.clone()
    for pair in range(channels // 2):
        a, b = (2 * pair, 2 * pair + 1) if rotation.interleaved else (pair, pair + channels // 2)
        result[..., a] = x[..., a] * cos[..., a] - x[..., b] * sin[..., a]
        result[..., b] = x[..., b] * cos[..., b] + x[..., a] * sin[..., b]
    return result.float().to(heads.dtype)


@on_each_backend
@pytest.mark.parametrize(("dtype", "kv_dtype"), [(torch.bfloat16,) * 2, (torch.float16,) * 2, (torch.bfloat16, FP8)])
@pytest.mark.parametrize(
    ("dim", "channels", "interleaved"), [(128, 128, False), (64, 64, True), (80, 48, False), (96, 32, True)]
)
def test_it_equals_a_rotation_and_then_a_scatter(backend, dtype, kv_dtype, dim, channels, interleaved):
    """Tokens are slices of one projection, and the last two have no slot."""
    device, tokens = backend.device, 11
    projection, rotation = drawn(tokens, 12, dim, dtype=dtype), rotation_of(13, channels, interleaved, dtype, device)
    slots, memory = torch.tensor([20, 0, -1, 8, 21, 5, -7, 13, 2]), drawn(7, 3, 3, 2 * dim, dtype=kv_dtype)
    descales = {"k_descale": torch.tensor([0.5, 2**-9, 4.0]), "v_descale": torch.tensor(0.25)}
    q, k, v = projection.split([6, 3, 3], 1)
    expected, given = memory.clone(), projection.to(device, copy=True)
    keys, values = expected.transpose(1, 2).split(dim, -1)
    scatter({"k": rotated(k, rotation), "k_cache": keys, "v": v, "v_cache": values, "slots": slots} | descales, 0)

    memory, q_out, k_out = memory.to(device), torch.zeros_like(q, device=device), torch.zeros_like(k, device=device)
    (keys, values), (q_in, k_in, v_in) = memory.transpose(1, 2).split(dim, -1), given.split([6, 3, 3], 1)
    descales = {name: each.to(device) for name, each in descales.items()}
    rotate_and_scatter(rotation, q_in, q_out, k_in, keys, v_in, values, slots.to(device), k_out, **descales)
    assert_same_bytes(q_out, rotated(q, rotation))
    assert_same_bytes(k_out, rotated(k, rotation))
    assert_same_bytes(memory, expected)
    assert_same_bytes(given, projection)


@on_each_backend
@pytest.mark.parametrize("interleaved", [False, True])
def test_mla_s_queries_turn_in_place(backend, interleaved):
    device, rotation = backend.device, rotation_of(5, 64, interleaved, device=backend.device)
    q, key, slots = drawn(5, 16, 192, device=device), drawn(5, 1, 576, device=device), torch.arange(5, device=device)
    expected = [torch.cat((x[..., :-64].cpu(), rotated(x[..., -64:], rotation)), 2) for x in (q, key)]
    rope, cache = q[..., 128:], torch.zeros_like(key)
    rotate_and_scatter(rotation, rope, rope, key[..., 512:], cache[..., 512:], key[..., :512], cache[..., :512], slots)
    assert_same_bytes(q, expected[0])
    assert_same_bytes(cache, expected[1])


@on_each_backend
@pytest.mark.parametrize("descale", [torch.tensor([0.5, 2**-9]), torch.tensor(2.0), None], ids=str)
def test_queries_are_quantised_by_their_kv_head(backend, descale):
    device, rotation = backend.device, rotation_of(3, 64, False, device=backend.device)
    q, k, caches = drawn(3, 6, 64, device=device), drawn(3, 2, 64, device=device), drawn(2, 4, 2, 64, dtype=FP8)
    q_out, (keys, values), no_slots = torch.empty_like(q, dtype=FP8), caches.to(device), torch.arange(0, device=device)
    expected = quantised(rotated(q, rotation).view(3, 2, -1), descale).view(q.shape)
    own = None if descale is None else descale.to(device)
    rotate_and_scatter(rotation, q, q_out, k, keys, k, values, no_slots, q_descale=own)
    assert_same_bytes(q_out, expected)
    assert_same_bytes(torch.stack((keys, values)), drawn(2, 4, 2, 64, dtype=FP8))


@on_each_backend
@pytest.mark.parametrize(
    ("first", "dim", "channels", "tokens"), [(1, 16, 16, 2), (0, 24, 16, 2), (0, 32, 8, 2), (0, 16, 16, 0)]
)
def test_odd_views_and_sizes(backend, first, dim, channels, tokens):
    device, rotation = backend.device, rotation_of(2, channels, False, device=backend.device)
    x = drawn(tokens, 2, 40, device=device)[..., first : first + dim]
    q_out, keys, values = x.new_zeros(3, 2, 2, dim)
    rotate_and_scatter(rotation, x, q_out[:tokens], x, keys, x, values, torch.arange(tokens, device=device))
    for got in (q_out, keys):
        assert_same_bytes(got[:tokens], rotated(x, rotation))


@on(*EMULATED)
@pytest.mark.parametrize("kv_dtype", ["bfloat16", "float8_e4m3fn"])
def test_it_is_one_kernel_that_warm_up_builds(backend, kv_dtype, monkeypatch):
    monkeypatch.setattr(kernel, "load", load := mock.Mock(wraps=kernel.load))
    x, (keys, values) = drawn(3, 2, 64), drawn(2, 4, 16, 2, 64, dtype=getattr(torch, kv_dtype))
    rotate_and_scatter(rotation_of(3, 64, False), x, torch.empty_like(x), x, keys, x, values, torch.tensor([5, 40, 6]))
    [(recipe, _)] = [call.args for call in load.call_args_list]
    assert recipe in recipes_for(Variant("bfloat16", kv_dtype, 128, 128), backend.arch, (jitattn.Backend.CUDA,))


@pytest.mark.gpu
def test_a_graph_reads_its_tables_and_slots_anew():
    x, rotation = drawn(64, 2, 128, device="cuda"), rotation_of(64, 128, False, device="cuda")
    cache, q_out = torch.zeros(2**23 + 64, 2, 128, dtype=torch.bfloat16, device="cuda"), torch.empty_like(x)
    slots, graph = torch.arange(64, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        slots.add_(2**22), rotation.sin.neg_()
        rotate_and_scatter(rotation, x, q_out, x[:, :1], cache[:, :1], x[:, 1:], cache[:, 1:], slots)
    for _ in range(2):  # the second lies beyond 4 GiB
        graph.replay()
        assert_same_bytes(q_out, rotated(x, rotation))
        assert torch.equal(cache[slots], torch.stack((q_out[:, 0], x[:, 1]), 1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": drawn(3, 3, 16)}, "q is bfloat16 of"),
        ({"q_out": drawn(3, 4, 16, dtype=torch.float16)}, "q_out is float16"),
        ({"k_out": drawn(2, 2, 16)}, "k_out is bfloat16 of"),
        ({"rotation": rotation_of(2, 16, False)}, "cos is bfloat16 of"),
        ({"rotation": rotation_of(3, 32, False)}, "cos is bfloat16 of"),
        ({"rotation": rotation_of(3, 16, False)._replace(sin=torch.ones(3, 16))}, "sin is float32"),
        ({"q_descale": torch.ones(4)}, "q_descale is float32 of"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    call = {"rotation": rotation_of(3, 16, False), "q": drawn(3, 4, 16), "q_out": drawn(3, 4, 16)}
    call |= {name: drawn(3, 2, 16) for name in ("k", "k_cache", "v", "v_cache")} | {"slots": torch.arange(3)}
    with pytest.raises(ValueError, match=message):
        rotate_and_scatter(**call | change)
