"""The values of a case, request by request, before they are laid out in memory."""

from dataclasses import dataclass
from itertools import cycle, islice

import torch
from torch import Tensor

from tests.support.case import FP8
from tests.support.memory import uploaded

PROFILE_QUERY = 16.0  # channel 0 of every query, when channel 0 of the keys carries a profile


@dataclass(frozen=True)
class Request:
    """Every tensor is float32, and holds values that its dtype in the call represents exactly."""

    q: Tensor  # (queries, heads, head_dim)
    k: Tensor  # (keys, kv_heads, head_dim); the appended ones come last and are not yet rotated
    v: Tensor
    qv: Tensor | None = None
    descales: Tensor | None = None  # (3, kv_heads): of q, k and v
    slopes: Tensor | None = None  # (heads,)
    sinks: Tensor | None = None  # (heads,), the same for every request
    rotary: Tensor | None = None  # (2, positions, rotary_dim / 2): cosines and sines, the same for every request
    rotary_start: int = 0
    appended: int = 0
    leftpad: int = 0
    index: int = 0  # in the batch that it was drawn for


def rounded(values, dtype):
    return values.to(getattr(torch, dtype)).float()


def default_scale(case):
    return ((0 if case.only_qv else case.head_dim) + (case.value_dim if case.qv else 0)) ** -0.5


def draw_requests(case, device):
    """Drawn on the CPU, so that a case has the same values on every device."""
    generator = torch.Generator().manual_seed(case.seed)
    batch = len(case.lengths)
    q_lens, k_lens = [queries for queries, _ in case.lengths], [keys for _, keys in case.lengths]

    def normal(*shape):
        return uploaded(torch.randn(shape, generator=generator), device)

    def uniform(*shape):
        return uploaded(torch.rand(shape, generator=generator), device)

    def each(values, default):
        return list(islice(cycle(values or [default]), batch))

    gain = case.q_gain * (case.softcap / 4 if case.softcap > 0 else 1)  # so that the cap matters
    q, k = normal(sum(q_lens), case.heads, case.head_dim) * gain, normal(sum(k_lens), case.kv_heads, case.head_dim)
    if case.profile:
        logits = case.peak * uploaded(torch.cat([_profile(case.profile, keys) for keys in k_lens]), device)
        q[..., 0] = PROFILE_QUERY
        k[..., 0] = logits[:, None] / (PROFILE_QUERY * (case.scale or default_scale(case)))
    columns = {
        "q": rounded(q, case.dtype).split(q_lens),
        "k": rounded(k, case.key_dtype).split(k_lens),
        "v": rounded(normal(sum(k_lens), case.kv_heads, case.value_dim), case.key_dtype).split(k_lens),
        "appended": list(map(min, each(case.appended, 0), k_lens)),
        "leftpad": each(case.leftpad, 0),
        "index": range(batch),
    }
    if case.values_are_keys:
        columns["v"] = columns["k"]
    if case.qv:
        columns["qv"] = rounded(normal(sum(q_lens), case.heads, case.value_dim), case.dtype).split(q_lens)
    if case.descales:
        shape = (batch, 3, case.kv_heads)
        columns["descales"] = 2 * (uniform(*shape) if case.descales == "per_head" else uniform(3, 1).expand(shape))
    if case.alibi:
        columns["slopes"] = 0.3 * uniform(batch if case.alibi == "per_request" else 1, case.heads).expand(batch, -1)
    if case.sinks:
        columns["sinks"] = [rounded(3 + 3 * normal(case.heads), case.sinks)] * batch
    if case.rotary_dim:
        filled = [
            pad + keys - new for pad, keys, new in zip(columns["leftpad"], k_lens, columns["appended"], strict=True)
        ]
        columns["rotary_start"] = [slots // 2 + 11 for slots in filled] if case.rotary_seqlens else filled
        positions = max(columns["rotary_start"]) + max(1, *q_lens, *columns["appended"])
        angles = 2 * torch.pi * uniform(max(positions, 2 * case.capacity), case.rotary_dim // 2)
        columns["rotary"] = [rounded(torch.stack([angles.cos(), angles.sin()]), rotary_dtype(case))] * batch
    return [Request(**{name: column[index] for name, column in columns.items()}) for index in range(batch)]


def rotary_dtype(case):
    return case.rotary_dtype or ("float32" if case.dtype == FP8 else case.dtype)


def _profile(name, keys):
    """Each key's share of the peak."""
    positions = torch.arange(keys)
    rising = positions / max(keys - 1, 1)
    return {
        "first": positions == 0,
        "middle": positions == keys // 2,
        "last": positions == keys - 1,
        "rising": rising,
        "falling": 1 - rising,
        "step": positions >= 8,
        "level": torch.ones(keys),
    }[name].float()
