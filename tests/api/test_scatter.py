from unittest import mock

import pytest
import torch

import jitattn
from jitattn.api.scatter import quantised, scatter
from jitattn.core.variant import Variant
from jitattn.families.registry import recipes_for
from jitattn.runtime import kernel
from tests.support.backends import EMULATED_AMPERE, EMULATED_CUDA, EMULATED_SM80, INTERPRETER, ON_GPU, TORCH, on
from tests.support.memory import bits

FP8 = torch.float8_e4m3fn
EMULATED = EMULATED_CUDA, EMULATED_SM80, EMULATED_AMPERE
on_each_backend = on(TORCH, INTERPRETER, *EMULATED, *ON_GPU)


def drawn(*shape, dtype=torch.bfloat16, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype).to(device)


def assert_same_bytes(got, expected):
    assert torch.equal(bits(got.cpu()), bits(expected))


@on_each_backend
@pytest.mark.parametrize(("dtype", "kv_dtype"), [(torch.bfloat16,) * 2, (torch.bfloat16, FP8), (torch.float16, FP8)])
@pytest.mark.parametrize(("dim", "page_size", "index"), [(72, 3, torch.int64), (256, 16, torch.int32)])
def test_only_the_named_slots_change(backend, dtype, kv_dtype, dim, page_size, index):
    """Tokens are slices of one projection, and the caches share their rows, with the heads first."""
    device, capacity = backend.device, 7 * page_size
    slots = [capacity - 1, 0, -1, 8, capacity, 5, -7, 13, 2]
    new, memory = drawn(11, 3, 3, dim, dtype=dtype), drawn(7, 3, page_size, 2 * dim, dtype=kv_dtype)
    descales, expected = (torch.tensor([0.5, 2**-9, 4.0]), torch.tensor(0.25)), memory.float()
    for token, slot in enumerate(slots):
        if 0 <= slot < capacity:
            k, v = new[token, 1].float(), new[token, 2].float()
            row = torch.cat((k / descales[0][:, None], v / descales[1]) if kv_dtype == FP8 else (k, v), 1)
            expected[slot // page_size, :, slot % page_size] = row.clamp(-448, 448)

    new, memory = new.to(device), memory.to(device)
    keys, values = memory.transpose(1, 2).split(dim, -1)
    every_other = torch.tensor(slots, dtype=index, device=device).repeat_interleave(2)[::2]
    scatter(new[:, 1], keys, new[:, 2], values, every_other, *(each.to(device) for each in descales))
    assert_same_bytes(memory, expected.to(kv_dtype))


@on_each_backend
def test_parts_of_different_sizes_are_joined(backend):
    nope, rope = drawn(9, 5, 256, device=backend.device)[..., :128], drawn(9, 1, 64, device=backend.device)
    joined = nope.new_zeros(9, 5, 192)
    scatter(nope, joined[..., :128], rope.expand(9, 5, 64), joined[..., 128:])
    assert torch.equal(joined, torch.cat((nope, rope.expand(9, 5, 64)), 2))


@on_each_backend
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_number_is_rounded_to_nearest_even_and_saturates(backend, dtype):
    numbers = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(16, 4, 1024)
    got, is_number = quantised(numbers.to(backend.device)).cpu(), ~numbers.isnan()
    assert torch.equal(got.float().isnan(), ~is_number)
    assert_same_bytes(got.view(torch.uint8)[is_number], numbers[is_number].float().clamp(-448, 448).to(FP8))


@on_each_backend
@pytest.mark.parametrize(("first", "dim", "tokens"), [(1, 8, 4), (0, 12, 4), (0, 8, 0), (0, 8, 1)])
def test_odd_views_and_few_tokens(backend, first, dim, tokens):
    k = drawn(tokens, 2, 16, device=backend.device)[..., first : first + dim]
    scatter(k, cache := k.new_zeros(5, 2, dim), slots=torch.arange(tokens, device=backend.device) + 1)
    assert torch.equal(cache, torch.nn.functional.pad(k, (0, 0, 0, 0, 1, 4 - tokens)))


@on_each_backend
def test_reserved_slots_are_left_alone(backend):
    k = drawn(3, 2, 8, device=backend.device)
    scatter(k, cache := torch.zeros_like(k), slots=torch.tensor([2, 0, 1], device=backend.device), first_slot=1)
    assert torch.equal(cache, torch.stack((k[1] * 0, k[2], k[0])))


@on(*EMULATED)
@pytest.mark.parametrize("kv_dtype", ["bfloat16", "float8_e4m3fn"])
def test_it_is_one_kernel_that_warm_up_builds(backend, kv_dtype, monkeypatch):
    monkeypatch.setattr(kernel, "load", load := mock.Mock(wraps=kernel.load))
    monkeypatch.setattr("jitattn.families.torch.scatter.scatter", None)
    caches = drawn(2, 4, 16, 2, 64, dtype=getattr(torch, kv_dtype))
    scatter(drawn(3, 2, 64), caches[0], drawn(3, 2, 64), caches[1], torch.tensor([5, 40, 6]))
    [(recipe, _)] = [call.args for call in load.call_args_list]
    assert recipe in recipes_for(
        Variant("bfloat16", kv_dtype, 128, 128), backend.arch, (jitattn.Backend(backend.name),)
    )


def test_compiling():
    k, cache = drawn(3, 2, 8), torch.zeros(2, 2, 2, 8, dtype=torch.bfloat16)
    torch.compile(scatter, backend="aot_eager", fullgraph=True)(k, cache, slots=torch.tensor([3, -1, 0]))
    assert torch.equal(cache.flatten(0, 1), torch.stack((k[2], k[1] * 0, k[1] * 0, k[0])))


def test_compiled_quantising_is_a_plain_cast():
    graphs, k = [], drawn(3, 2, 8) * 400
    got = torch.compile(quantised, backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True)(k)
    assert_same_bytes(got, quantised(k))
    assert "where" not in graphs[0]


@pytest.mark.gpu
def test_a_graph_reads_its_slots_and_tokens_anew():
    k, cache = drawn(64, 8, 128, device="cuda"), torch.zeros(2**23 + 64, 2, 128, dtype=torch.bfloat16, device="cuda")
    slots, graph = torch.arange(64, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        scatter(k.mul_(2)[:, :2], cache, slots=slots.add_(2**22))
    for _ in range(2):  # the second lies beyond 4 GiB
        graph.replay()
        assert torch.equal(cache[slots], k[:, :2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"slots": torch.zeros(3)}, "slots is float32"),
        ({"slots": torch.arange(4)}, "with 4 tokens or more"),
        ({"v": drawn(3, 2, 8, dtype=torch.float16)}, "v is float16"),
        ({"v_cache": drawn(5, 4, 2, 8)}, "v_cache is bfloat16 of"),
        ({"k_cache": drawn(4, 4, 1, 8)}, "k_cache is bfloat16 of"),
        ({"k_descale": torch.ones(3)}, "k_descale is float32 of"),
        ({"v_descale": torch.ones((), device="meta")}, "v_descale is on meta"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    call = {"k": drawn(3, 2, 8), "v": drawn(3, 2, 8), "k_cache": drawn(4, 4, 2, 8), "v_cache": drawn(4, 4, 2, 8)}
    with pytest.raises(ValueError, match=message):
        scatter(**call | change)
