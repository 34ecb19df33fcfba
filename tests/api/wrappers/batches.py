"""Batches in FlashInfer's layouts, with NaN in all memory that holds no token."""

import itertools
from dataclasses import dataclass

import numpy as np
import torch

import jitattn

FP8 = torch.float8_e4m3fn

# (queries, keys): a prefill, a decode, no queries, more queries than keys, no keys, and a full last page.
SHORT = ((9, 9), (1, 70), (0, 5), (5, 3), (2, 0), (4, 32))
LONG = ((300, 300), (1, 777), (0, 50), (150, 530), (200, 70), (2, 0), (3, 256))
DECODES = ((1, 70), (1, 0), (1, 32), (1, 1))

RAGGED, PAGED = jitattn.BatchPrefillWithRaggedKVCacheWrapper, jitattn.BatchPrefillWithPagedKVCacheWrapper
DECODE, MLA = jitattn.BatchDecodeWithPagedKVCacheWrapper, jitattn.BatchMLAPagedAttentionWrapper
WRAPPERS = {"ragged": RAGGED, "paged": PAGED, "decode": DECODE}


def ints(values, device="cpu"):
    return torch.tensor(list(values), dtype=torch.int32, device=device)


def offsets(counts):
    return ints(itertools.accumulate(counts, initial=0))


def workspace(device="cpu", size=0):
    return torch.empty(size, dtype=torch.uint8, device=device)


def packed(masks):
    """Each request's matrix from a new byte on, with its first entry in the lowest bit."""
    return torch.from_numpy(np.concatenate([np.packbits(mask.numpy(), bitorder="little") for mask in masks]))


def flat(masks):
    return torch.cat([mask.flatten() for mask in masks])


def tree_mask(parents, cached):
    mask = torch.eye(len(parents), dtype=torch.bool)
    for token, parent in enumerate(parents):
        if parent >= 0:
            mask[token] |= mask[parent]
    return torch.cat((mask.new_ones(len(parents), cached), mask), 1)


def random_tree(rng, drafts, cached):
    return tree_mask([rng.randrange(-1, token) for token in range(drafts)], cached)


@dataclass
class Batch:
    """Each request's tokens stay on the host, for the reference. The methods lay them out on `device`."""

    lengths: tuple = SHORT
    device: str = "cpu"
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 64
    head_dim_v: int = 0
    page_size: int = 16
    dtype: torch.dtype = torch.float16
    kv_dtype: torch.dtype = None
    layout: str = "NHD"
    pool: int = 0  # the least number of pages in the cache
    seed: int = 0

    def __post_init__(self):
        self.head_dim_v, self.kv_dtype = self.head_dim_v or self.head_dim, self.kv_dtype or self.dtype
        self.random = torch.Generator().manual_seed(self.seed)
        self.queries, self.keys = ([pair[side] for pair in self.lengths] for side in (0, 1))
        self.qs = [self.normal(n, self.heads, self.head_dim).to(self.dtype) for n in self.queries]
        self.ks = [self.normal(n, self.kv_heads, self.head_dim).to(self.kv_dtype) for n in self.keys]
        self.vs = [self.normal(n, self.kv_heads, self.head_dim_v).to(self.kv_dtype) for n in self.keys]
        counts = [-(-n // self.page_size) for n in self.keys]
        self.pool = max(self.pool, sum(counts) + 3)
        self.qo_indptr, self.kv_indptr, self.page_indptr = offsets(self.queries), offsets(self.keys), offsets(counts)
        self.indices = torch.randperm(self.pool, generator=self.random)[: sum(counts)].int()
        self.last_page_len = ints((n - 1) % self.page_size + 1 if n else 0 for n in self.keys)

    def normal(self, *shape):
        return torch.randn(shape, generator=self.random)

    def random_masks(self):
        return [torch.rand(pair, generator=self.random) < 0.6 for pair in self.lengths]

    def packed_tokens(self, parts, rows=0):
        tokens = torch.cat([part.float() for part in parts])
        padding = tokens.new_full((max(rows - len(tokens), 0), *tokens.shape[1:]), torch.nan)
        return torch.cat((tokens, padding)).to(self.device, parts[0].dtype)

    def q(self, rows=0):
        return self.packed_tokens(self.qs, rows)

    def ragged(self, rows=0):
        k, v = self.packed_tokens(self.ks, rows), self.packed_tokens(self.vs, rows)
        return (k, v) if self.layout == "NHD" else (k.transpose(0, 1).contiguous(), v.transpose(0, 1).contiguous())

    def pages(self, parts):
        cache = torch.full((self.pool, self.page_size, *parts[0].shape[1:]), torch.nan)
        for first, tokens in zip(self.page_indptr.tolist(), parts, strict=False):
            slot = torch.arange(len(tokens))
            cache[self.indices[first + slot // self.page_size], slot % self.page_size] = tokens.float()
        return (cache if self.layout == "NHD" else cache.transpose(1, 2).contiguous()).to(self.device, self.kv_dtype)

    def pair(self):
        return self.pages(self.ks), self.pages(self.vs)

    def cache(self):
        return torch.stack([half.float() for half in self.pair()], 1).to(self.kv_dtype)

    def inputs(self, kind):
        """What `run` takes."""
        if kind == "ragged":
            return self.q(), *self.ragged()
        return self.q(), self.cache() if self.head_dim == self.head_dim_v else self.pair()

    def arguments(self, kind):
        """What `plan` needs, by name."""
        common = {"num_qo_heads": self.heads, "num_kv_heads": self.kv_heads}
        common |= {"q_data_type": self.dtype, "kv_data_type": self.kv_dtype}
        tables = {"indptr": self.page_indptr, "indices": self.indices, "last_page_len": self.last_page_len}
        if kind == "decode":
            return common | tables | {"head_dim": self.head_dim, "page_size": self.page_size}
        common |= {"qo_indptr": self.qo_indptr, "head_dim_qk": self.head_dim, "head_dim_vo": self.head_dim_v}
        if kind == "ragged":
            return common | {"kv_indptr": self.kv_indptr}
        return common | {f"paged_kv_{name}": table for name, table in tables.items()} | {"page_size": self.page_size}

    def planned(self, kind, wrapper=None, **settings):
        wrapper = wrapper or WRAPPERS[kind](workspace(self.device), self.layout)
        wrapper.plan(**self.arguments(kind) | settings)
        return wrapper

    def run(self, kind, **settings):
        return self.planned(kind, **settings).run(*self.inputs(kind), return_lse=True)


def latent_batch(lengths, device, **fields):
    """`qs` and `ks` are the positional parts, `nopes` the other queries, and `vs` the compressed cache."""
    batch = Batch(lengths, device, **{"heads": 16, "kv_heads": 1, "head_dim_v": 512} | fields)
    batch.nopes = [batch.normal(n, batch.heads, batch.head_dim_v).to(batch.dtype) for n in batch.queries]
    return batch


def latent_arguments(batch, causal=True, sm_scale=0.04):
    tables = batch.qo_indptr, batch.page_indptr, batch.indices, ints(batch.keys)
    sizes = batch.heads, batch.head_dim_v, batch.head_dim, batch.page_size
    return *tables, *sizes, causal, sm_scale, batch.dtype, batch.kv_dtype


def latent_inputs(batch):
    kpe, ckv = batch.pair()
    return batch.packed_tokens(batch.nopes), batch.q(), ckv[:, :, 0], kpe[:, :, 0]
