"""Small valid calls, for tests to change one thing in."""

import functools

import torch

import jitattn

FP8 = torch.float8_e4m3fn


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)


def dense(**changes):
    arguments = {"q": randn(2, 5, 4, 64), "k": randn(2, 7, 2, 64), "v": -randn(2, 7, 2, 64)}
    return functools.partial(jitattn.flash_attn_func, **arguments | changes)


def varlen(**changes):
    arguments = {"q": randn(8, 4, 64), "k": randn(12, 2, 64), "v": -randn(12, 2, 64)}
    arguments |= {"cu_seqlens_q": ints(0, 3, 8), "cu_seqlens_k": ints(0, 5, 12)}
    return functools.partial(jitattn.flash_attn_varlen_func, **arguments | changes)


def kvcache(**changes):
    arguments = {"q": randn(2, 3, 4, 64), "k_cache": randn(2, 16, 2, 64), "v_cache": -randn(2, 16, 2, 64)}
    return functools.partial(jitattn.flash_attn_with_kvcache, **arguments | {"cache_seqlens": ints(5, 9)} | changes)


def paged(**changes):
    arguments = {"k_cache": randn(9, 4, 2, 64), "v_cache": -randn(9, 4, 2, 64)}
    return kvcache(**arguments | {"page_table": ints((3, 1, 8, 0), (2, 7, 5, 4))} | changes)


def appending(**changes):
    return kvcache(**{"k": randn(2, 3, 2, 64), "v": -randn(2, 3, 2, 64)} | changes)


def rotating(**changes):
    angles = randn(16, 16, dtype=torch.float32)
    return appending(**{"rotary_cos": angles.cos(), "rotary_sin": angles.sin()} | changes)
