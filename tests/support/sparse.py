"""Hostile inputs for sparse attention, and what it must give. Nothing here shares code with the product."""

import math
from dataclasses import dataclass, fields

import torch

POISON = 0xFF  # NaN in every format of a cache


@dataclass(frozen=True)
class SparseCase:
    tokens: tuple[int, ...] = (5,)
    heads: int = 16
    dim: int = 576
    dim_v: int = 512
    dtype: str = "bfloat16"
    packed: bool = False
    scale_dtype: str = "float32"  # what can hold the scales of a packed key of 576 exactly
    page_size: int = 0  # 0: a cache with no axis of pages
    topk: int = 150
    extra_topk: int = 0
    lengths: str = ""  # "token" or "request": whom each length is for
    sinks: bool = False
    holes: bool = True
    num_splits: int = 0
    max_logits: bool = False
    slots: int = 384
    seed: int = 0

    def __str__(self):
        changed = (f"{f.name}={getattr(self, f.name)}" for f in fields(self) if getattr(self, f.name) != f.default)
        return "-".join(changed).replace(" ", "") or "plain"


def _pack(keys, scale_dtype):
    """The keys as they read back, which is in bfloat16, and the bytes of each slot in each region of a page."""
    slots, narrow = len(keys), 512 if keys.shape[1] == 576 else 448
    groups = keys[:, :narrow].reshape(slots, -1, 128 if narrow == 512 else 64)
    scales = groups.abs().amax(-1, keepdim=True) / 448
    exponents = scales.log2().ceil()
    scales = scales.to(getattr(torch, scale_dtype)).float() if narrow == 512 else exponents.exp2()
    stored, wide = (groups / scales).clamp(-448, 448).to(torch.float8_e4m3fn), keys[:, narrow:].bfloat16()
    meant = torch.cat(((stored.float() * scales).flatten(1).bfloat16(), wide), 1)

    def as_bytes(*parts):
        return torch.cat([part.flatten(1).contiguous().view(torch.uint8) for part in parts], 1)

    if narrow == 512:
        regions = [as_bytes(stored, scales, wide)]
    else:
        regions = [as_bytes(stored, wide), as_bytes((exponents + 127).byte(), torch.full((slots, 1), POISON).byte())]
    return meant, regions


def cache_for(case, indices, page_size, generator, device):
    """Every slot that no index names holds NaN, as does the memory around the pages."""
    keys = torch.randn(case.slots, case.dim, generator=generator)
    gains = 2 ** (4 * torch.rand(case.slots, 9, generator=generator) - 3)  # so that each group has a scale of its own
    keys *= gains.repeat_interleave(64, 1)[:, : case.dim]
    unused = torch.ones(case.slots, dtype=torch.bool)
    unused[indices[indices >= 0]] = False
    if case.packed:
        meant, regions = _pack(keys, case.scale_dtype)
    else:
        meant = keys.to(getattr(torch, case.dtype))
        regions = [meant.view(torch.uint8)]
    pages = case.slots // (page_size or case.slots)
    body = torch.cat([region.masked_fill(unused[:, None], POISON).view(pages, -1) for region in regions], 1)
    memory = torch.nn.functional.pad(body, (0, 16 - body.shape[1] % 16, 1, 1), value=POISON).to(device)
    cache = memory[1:-1, : body.shape[1]].view(torch.float8_e4m3fn if case.packed else meant.dtype)
    cache = cache.unflatten(1, (case.slots // pages, 1, -1))
    return meant.double(), cache if page_size else cache[0]


def _list(case, topk, generator):
    """The indices and lengths to pass, and the slots that count, with -1 for the others. Some repeat."""
    count = math.prod(case.tokens)
    indices = torch.randint(case.slots // 8, case.slots, (count, topk), generator=generator)
    indices[:, 1:2] = 0
    indices[:, 2:3] = case.slots - 1
    if case.holes:
        outside = torch.tensor([-1, -1, -1, -7, case.slots, 2**31 - 1, -(2**31)])
        drawn = outside[torch.randint(len(outside), indices.shape, generator=generator)]
        indices = drawn.where(torch.rand(indices.shape, generator=generator) < 0.2, indices)
        indices[1::4], indices[2::4, :70] = -1, -1  # a token with no key, and one with none in its first block
    counts, lengths = (indices >= 0) & (indices < case.slots), None
    if case.lengths:
        shape = case.tokens if case.lengths == "token" else case.tokens[:1]
        lengths = torch.randint(topk + 1, shape, generator=generator)
        lengths.view(-1)[0], lengths.view(-1)[3::4] = topk + 9, 0
        within = torch.arange(topk) < lengths.flatten().repeat_interleave(count // lengths.numel())[:, None]
        indices, counts = indices.where(within, 5), counts & within  # slot 5 holds NaN
    return indices.view(*case.tokens, topk).int(), lengths, indices.where(counts, -1)


def draw(case, device):
    """The keywords of `sparse_attention`, and the output, the LSE and the largest logits in float64."""
    generator = torch.Generator().manual_seed(case.seed)
    q = (3 * torch.randn(*case.tokens, case.heads, case.dim, generator=generator)).to(getattr(torch, case.dtype))
    arguments = {"q": q.to(device), "head_dim_v": case.dim_v, "num_splits": case.num_splits}
    arguments |= {"return_softmax_lse": True, "return_max_logits": case.max_logits}
    keys, used = [], []
    lists = [("", case.topk, case.page_size), ("extra_", case.extra_topk, min(case.page_size, 2))]
    for prefix, topk, page_size in lists[: 1 + bool(case.extra_topk)]:
        indices, lengths, slots = _list(case, topk, generator)
        meant, arguments[f"{prefix}kv"] = cache_for(case, slots, page_size, generator, device)
        arguments[f"{prefix}indices"] = indices.to(device)
        arguments[f"{prefix}topk_length"] = None if lengths is None else lengths.int().to(device)
        keys.append(meant.to(device)[slots.to(device)])
        used.append(slots.to(device) >= 0)
    keys, used = torch.cat(keys, 1), torch.cat(used, 1)
    scores = arguments["q"].double().flatten(0, -3) @ keys.mT * case.dim**-0.5
    scores = torch.nn.functional.pad(scores.masked_fill(~used[:, None], -math.inf), (0, 1), value=-math.inf)
    lse, largest = scores.logsumexp(-1), scores.amax(-1)
    if case.sinks:
        sinks = 4 + 3 * torch.randn(case.heads, generator=generator)
        sinks[0], sinks[-1] = math.inf, -math.inf
        scores[..., -1] = arguments["sinks"] = sinks.to(device)
    out = scores.softmax(-1).nan_to_num()[..., :-1] @ keys[..., : case.dim_v]
    return arguments, [each.unflatten(0, case.tokens) for each in (out, lse, largest)]


def verify(case, results, wanted):
    """P and the output are each rounded once."""
    tolerance = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 1e-5}[case.dtype]
    out, *statistics = results
    assert (out.shape, out.dtype) == (wanted[0].shape, getattr(torch, case.dtype))
    error, size = (out.double() - wanted[0]).norm(dim=-1), wanted[0].norm(dim=-1)
    wrong = ~(error <= tolerance * size + 1e-5 * (size > 0))
    assert not wrong.any(), f"rows {wrong.nonzero()[:8].tolist()} are off by {(error / size)[wrong][:8].tolist()}"
    assert len(statistics) == 1 + case.max_logits
    for got, want in zip(statistics, wanted[1:], strict=False):
        torch.testing.assert_close(got, want.float(), rtol=0, atol=1e-3)
