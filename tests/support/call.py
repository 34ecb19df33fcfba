"""Lays requests out as the arguments of a public function, with poison wherever it must not look."""

from dataclasses import dataclass
from itertools import accumulate

import torch

import jitattn
from tests.support import hooks
from tests.support.case import Case
from tests.support.memory import poisoned, poisoned_keys_and_values, put, unwritten, uploaded
from tests.support.requests import Request, default_scale, draw_requests, rotary_dtype

FUNCTIONS = {
    "dense": "flash_attn_func",
    "varlen": "flash_attn_varlen_func",
    "kvcache": "flash_attn_with_kvcache",
    "decode": "paged_decode",
}
INFLATED = 2**19  # above every length in the suite
GARBAGE_PAGES = (-1, 2**31 - 1, 2**24 + 1, -(2**31))


@dataclass(frozen=True)
class Call:
    case: Case
    requests: list[Request]
    arguments: dict
    query_rows: tuple  # indexes q and out: every request's rows, in order
    appended_slots: tuple  # indexes the caches
    key_rows: tuple  # indexes k and v, or the caches: every request's keys, in order

    @property
    def function(self):
        return getattr(jitattn, FUNCTIONS[self.case.function])

    @property
    def tensors(self):
        return {name: value for name, value in self.arguments.items() if torch.is_tensor(value)}

    @property
    def device(self):
        return self.requests[0].q.device

    def run(self, **changes):
        return self.function(**self.arguments | changes)

    def rows_of(self, result):
        """Copies of the rows that count, from any function's result: out (rows, heads, dim), lse (rows, heads)."""
        out, lse = (result, None) if torch.is_tensor(result) else result[:2]
        return out[self.query_rows], None if lse is None else lse.transpose(-1, -2)[self.query_rows]


def prepare(case, device, requests=None):
    """`requests`, if given, stand in for the lengths and values that the case would draw."""
    requests = draw_requests(case, device) if requests is None else requests
    builder = _Builder(case, requests, device)
    query_rows = builder.add_queries()
    appended_slots = builder.add_keys()
    builder.add_small_tensors()
    builder.add_scalars()
    arguments = _decode_arguments(case, builder) if case.function == "decode" else builder.arguments
    arguments = arguments | hooks.arguments(case, device) | dict(case.options)
    return Call(case, requests, arguments, query_rows, appended_slots, builder.key_rows)


def _decode_arguments(case, builder):
    names = {
        "q": "query",
        "k_cache": "key_cache",
        "v_cache": "value_cache",
        "page_table": "block_table",
        "cache_seqlens": "seq_lens",
        "out": "out",
    }
    return {theirs: builder.arguments[ours] for ours, theirs in names.items()} | {
        "scale": default_scale(case) if case.scale is None else case.scale,
        "max_seq_len": max(1, case.capacity, *builder.k_lens),
    }


class _Builder:
    def __init__(self, case, requests, device):
        self.case, self.requests, self.device = case, requests, device
        self.q_lens = [len(request.q) for request in requests]
        self.k_lens = [len(request.k) for request in requests]
        self.generator = torch.Generator().manual_seed(case.seed)
        self.arguments = {}

    def ints(self, values):
        return uploaded(torch.tensor(values, dtype=torch.int32), self.device)

    def joined(self, name):
        return torch.cat([getattr(request, name) for request in self.requests])

    def on_device(self, index):
        return tuple(uploaded(axis, self.device) for axis in index)

    def place(self, lengths, *, packed, spare=0, least=0):
        """Room for requests of these lengths: its leading sizes, the index of the used rows, and cu_seqlens."""
        request, token = _tokens(lengths)
        if not packed:
            return (len(lengths), max(lengths) + spare), self.on_device((request, token)), None
        starts = [0, *accumulate(length + spare for length in lengths)]
        return (max(starts[-1], least),), self.on_device((torch.tensor(starts)[request] + token,)), self.ints(starts)

    def add_queries(self):
        case, arguments = self.case, self.arguments
        packed = case.function == "decode" or (case.packed_q and case.function != "dense")
        rows, index, starts = self.place(self.q_lens, packed=packed, spare=case.spare_q, least=case.total_q)
        for name, dim in {"q": case.head_dim, "qv": case.value_dim}.items():
            if name == "q" or case.qv:
                arguments[name] = poisoned((*rows, case.heads, dim), case.dtype, self.device, case.poison, case.views)
                put(arguments[name], index, self.joined(name))
        if case.out:
            views = "sliced" if case.views == "spaced" else case.views
            arguments["out"] = unwritten((*rows, case.heads, case.value_dim), case.out_dtype, self.device, views)
        if case.function != "dense":
            arguments["cu_seqlens_q"] = starts
            arguments["max_seqlen_q"] = self.upper_bound(self.q_lens, case.spare_q)
        if case.spare_q or not (packed or len(set(self.q_lens)) == 1):
            arguments["seqused_q"] = self.ints(self.q_lens)
        return index

    def upper_bound(self, lengths, spare):
        bounds = {"exact": max(lengths) + spare, "absent": None, "inflated": INFLATED}
        return (bounds | {"one": 1, "half": max(lengths) // 2})[self.case.max_seqlen]

    def add_keys(self):
        case, arguments = self.case, self.arguments
        if case.function == "varlen" or (case.function == "kvcache" and case.max_seqlen in ("one", "half")):
            arguments["max_seqlen_k"] = self.upper_bound(self.k_lens, case.spare_k)
        if case.cached:
            return self.add_cache("k_cache", "v_cache")
        if case.page_size:
            if case.packed_k:
                arguments["cu_seqlens_k"] = self.ints([0, *accumulate(self.k_lens)])
            else:
                arguments |= {"cu_seqlens_k": None, "seqused_k": self.ints(self.k_lens)}
            return self.add_cache("k", "v")
        packed = case.packed_k and case.function != "dense"
        least = case.capacity * len(self.requests)
        rows, index, starts = self.place(self.k_lens, packed=packed, spare=case.spare_k, least=least)
        self.key_rows = index
        for name, tensor in zip("kv", poisoned_keys_and_values(case, rows, self.device, case.views), strict=True):
            put(tensor, index, self.joined(name))
            arguments[name] = tensor
        if case.function == "varlen":
            arguments["cu_seqlens_k"] = starts
        if case.spare_k or not (packed or len(set(self.k_lens)) == 1):
            arguments["seqused_k"] = self.ints(self.k_lens)
        return ()

    def add_cache(self, *names):
        case, arguments, batch = self.case, self.arguments, len(self.requests)
        leftpad = torch.tensor([request.leftpad for request in self.requests])
        ends = leftpad + torch.tensor(self.k_lens)
        filled = ends - torch.tensor([request.appended for request in self.requests])
        capacity = max(int(ends.max()) + case.spare_k, case.capacity, 1)
        cache_rows = batch + 2 * case.batch_idx
        row_of = torch.randperm(cache_rows, generator=self.generator)[:batch] if case.batch_idx else torch.arange(batch)

        request, key = _tokens(self.k_lens)
        slot = leftpad[request] + key
        if case.page_size:
            table, pages = self.page_table(cache_rows, row_of, capacity)
            rows = (pages, case.page_size)
            index = (table[row_of[request], slot // case.page_size], slot % case.page_size)
            arguments["page_table"] = uploaded(table.int(), self.device)
            if case.views != "contiguous":
                arguments["page_table"] = arguments["page_table"].repeat(1, 2)[:, : table.shape[1]]
        else:
            rows, index = (cache_rows, capacity), (row_of[request], slot)

        self.key_rows = self.on_device(index)
        new = slot >= filled[request]
        stored = ~new & (index[0] >= 0) & (index[0] < rows[0])
        views = "sliced" if case.views in ("misaligned", "spaced") else case.views  # which a cache may not be
        caches = poisoned_keys_and_values(case, rows, self.device, views)
        slots, old = self.on_device(axis[stored] for axis in index), self.on_device(stored.nonzero(as_tuple=True))
        for name, source, cache in zip(names, "kv", caches, strict=True):
            put(cache, slots, self.joined(source)[old])
            arguments[name] = cache
        if case.cached:
            arguments["cache_seqlens"] = self.ints(filled.tolist())
        if case.batch_idx:
            arguments["cache_batch_idx"] = self.ints(row_of.tolist())
        if case.leftpad:
            arguments["cache_leftpad"] = self.ints(leftpad.tolist())
        if case.appended:
            self.add_appended(self.on_device(new.nonzero(as_tuple=True)))
        return self.on_device(axis[new] for axis in index)

    def page_table(self, table_rows, row_of, capacity):
        """Shuffled pages, and garbage in every entry that the call has no reason to follow."""
        size, left = self.case.page_size, self.case.window[0]
        used = torch.zeros(table_rows, -(-capacity // size), dtype=torch.bool)
        for row, request in zip(row_of, self.requests, strict=True):
            keys = len(request.k)
            needed = min(max(keys - len(request.q) - left, 0), keys - request.appended)
            first = request.leftpad + needed if left >= 0 else 0
            used[row, first // size : -(-(request.leftpad + keys) // size)] = True
        count = int(used.sum())
        pages = 2 + (used.numel() if self.case.capacity else count)
        table = torch.tensor(GARBAGE_PAGES)[torch.randint(len(GARBAGE_PAGES), used.shape, generator=self.generator)]
        table[used] = 1 + torch.randperm(pages - 1, generator=self.generator)[:count]  # page 0 stays poisoned
        return table, pages

    def add_appended(self, new):
        case, lengths = self.case, [request.appended for request in self.requests]
        packed = case.packed_q or len(set(lengths)) > 1
        rows, index, self.arguments["cu_seqlens_k_new"] = self.place(lengths, packed=packed, least=case.total_q)
        for name, tensor in zip("kv", poisoned_keys_and_values(case, rows, self.device, case.views), strict=True):
            put(tensor, index, self.joined(name)[new])
            self.arguments[name] = tensor

    def add_small_tensors(self):
        case, arguments, first = self.case, self.arguments, self.requests[0]
        if case.sinks:
            arguments["sinks"] = first.sinks.to(getattr(torch, case.sinks))
        if case.alibi:
            slopes = torch.stack([request.slopes for request in self.requests])
            arguments["alibi_slopes"] = slopes if case.alibi == "per_request" else slopes[0]
        if case.descales:
            descales = torch.stack([request.descales for request in self.requests], dim=-1).transpose(1, 2)
            for name, each in zip("qkv", descales, strict=True):
                forms = {"per_head": each, "expanded": each[0, 0].expand_as(each), "scalar": each[0, 0]}
                arguments[f"{name}_descale"] = forms[case.descales]
        if case.rotary_dim:
            arguments["rotary_cos"], arguments["rotary_sin"] = first.rotary.to(getattr(torch, rotary_dtype(case)))
            arguments["rotary_interleaved"] = case.rotary_interleaved
        if case.rotary_seqlens:
            arguments["rotary_seqlens"] = self.ints([request.rotary_start for request in self.requests])

    def add_scalars(self):
        case = self.case
        self.arguments |= {
            "softmax_scale": case.scale,
            "causal": case.causal,
            "window_size": case.window,
            "attention_chunk": case.chunk,
            "softcap": case.softcap,
            "return_attn_probs" if case.function == "dense" else "return_softmax_lse": case.lse,
        }
        if case.only_qv:
            self.arguments["only_qv"] = True


def _tokens(lengths):
    """For each token of requests of these lengths, its request and its place in it."""
    lengths = torch.tensor(lengths)
    request = torch.repeat_interleave(lengths)
    return request, torch.arange(len(request)) - (lengths.cumsum(0) - lengths)[request]
