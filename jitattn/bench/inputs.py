"""A case's tensors, and how far a result is from attention over them in float32."""

from collections.abc import Sequence

import torch
from torch import Tensor

from jitattn.bench.cases import Case

CHECKED_ROWS = 64


def _offsets(lens: Sequence[int], device: str) -> Tensor:
    return torch.tensor([0, *lens], device=device).cumsum(0).int()


class Layout:
    """What all draws share: each sequence's offsets, a shuffled page table, and the layer's sinks and slopes."""

    def __init__(self, case: Case, device: str) -> None:
        self.device = device
        self.cu_q, self.cu_k = _offsets(case.q_lens, device), _offsets(case.kv_lens, device)
        self.kv_lens = self.cu_k.diff()
        # The largest sinks weigh as much as thousands of keys, so a contender that drops them fails the check.
        self.sinks = torch.linspace(10, 0, case.heads, device=device).to(case.dtype) if case.sinks else None
        self.slopes = torch.logspace(-0.5, -8, case.heads, base=2, device=device) if case.alibi else None
        if not case.page:
            return
        counts = [-(-n // case.page) for n in case.kv_lens]
        self.page_indptr = _offsets(counts, device)
        self.pages = torch.randperm(sum(counts), device=device).int()
        self.last_page_len = (self.kv_lens - 1) % case.page + 1
        self.table = torch.nn.utils.rnn.pad_sequence(list(torch.split(self.pages, counts)), batch_first=True)
        slots = (self.table[..., None] * case.page + torch.arange(case.page, device=device)).flatten(1)
        self.slots = slots[torch.arange(slots.shape[1], device=device) < self.kv_lens[:, None]]


class Inputs:
    """One random draw: ragged q, k, v, and the same keys and values in pages."""

    def __init__(self, case: Case, layout: Layout) -> None:
        dtype = torch.float8_e4m3fn if case.fp8 else case.dtype

        def draw(*shape: int, gain: float = 1.0) -> Tensor:
            return torch.empty(*shape, device=layout.device, dtype=case.dtype).normal_(std=gain).to(dtype)

        def paged(x: Tensor) -> Tensor:
            bits = x.view(torch.int8 if case.fp8 else torch.int16)  # torch cannot scatter fp8
            pool = bits.new_zeros(len(layout.pages) * case.page, *x.shape[1:])
            pool[layout.slots] = bits
            return pool.view(dtype).view(-1, case.page, *x.shape[1:])

        rows, keys = sum(case.q_lens), sum(case.kv_lens)
        self.q = draw(rows, case.heads, case.dim, gain=case.q_gain)
        self.q16 = self.q.to(case.dtype)
        self.qv = draw(rows, case.heads, case.dim_v, gain=case.q_gain) if case.mla else None
        self.k, self.v = draw(keys, case.kv_heads, case.dim), draw(keys, case.kv_heads, case.dim_v)
        if case.page and self.qv is not None:  # a server keeps MLA's latent and rotary parts in one row
            self.q_joined = torch.cat((self.qv.to(case.dtype), self.q16), -1).to(dtype)
            self.kv_pages = paged(torch.cat((self.v.to(case.dtype), self.k.to(case.dtype)), -1).to(dtype))
            self.v_pages, self.k_pages = self.kv_pages[..., : case.dim_v], self.kv_pages[..., case.dim_v :]
        elif case.page:
            self.k_pages, self.v_pages = paged(self.k), paged(self.v)


def hidden(case: Case, positions: Tensor, keys: int) -> Tensor:
    """(positions, keys): true where the query does not see the key."""
    (first, end), key = case.visible(positions[:, None], keys), torch.arange(keys, device=positions.device)
    return (key < first) | (key >= end)


def _expected(case: Case, layout: Layout, x: Inputs, request: int, rows: Tensor) -> Tensor:
    count, first_key = case.kv_lens[request], sum(case.kv_lens[:request])
    k, v = (tensor[first_key : first_key + count].float() for tensor in (x.k, x.v))
    at, positions = rows + sum(case.q_lens[:request]), rows + count - case.q_lens[request]

    def products(queries: Tensor, keys: Tensor) -> Tensor:
        grouped = queries.to(case.dtype)[at].float().view(len(rows), case.kv_heads, -1, keys.shape[-1])
        return torch.einsum("qhgd,khd->hgqk", grouped, keys).flatten(0, 1)

    scores = (products(x.q, k) if x.qv is None else products(x.q, k) + products(x.qv, v)) * case.scale
    if case.softcap:
        scores = case.softcap * torch.tanh(scores / case.softcap)
    if layout.slopes is not None:
        scores -= layout.slopes[:, None, None] * (positions[:, None] - torch.arange(count, device=rows.device)).abs()
    scores.masked_fill_(hidden(case, positions, count), -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if layout.sinks is not None:
        total = total.logaddexp(layout.sinks.float()[:, None, None])
    weights = (scores - total).exp().view(case.kv_heads, -1, len(rows), count)
    return torch.einsum("hgqk,khd->qhgd", weights, v).flatten(1, 2)


def error(case: Case, layout: Layout, x: Inputs, out: Tensor) -> float:
    """The worst relative error, on sampled rows of the first, middle and last sequence. It is NaN if one is."""
    out, errors = out.reshape(-1, case.heads, case.dim_v), []
    for request in {0, len(case.q_lens) // 2, len(case.q_lens) - 1}:
        rows = torch.randperm(case.q_lens[request], device=out.device)[:CHECKED_ROWS]
        expected = _expected(case, layout, x, request, rows)
        errors.append((out[rows + sum(case.q_lens[:request])].float() - expected).norm() / expected.norm())
    return float(torch.stack(errors).max())
