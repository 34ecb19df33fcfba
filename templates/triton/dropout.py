# Which probabilities dropout keeps. It is a hash of the pair's indices, so every kernel and tile finds the same.
# jitattn/families/torch/dropout.py is the same function.
from collections import namedtuple

import triton
import triton.language as tl

# One request's seeds. A pair is kept if its hash is at least the threshold.
Dropout = namedtuple("Dropout", "query_seed key_seed threshold")


@triton.jit
def scrambled(x):
    x = x * 0x7FEB352D
    return (x ^ (x >> 15)) * 0x2C1B3C6D


@triton.jit
def absorbed(state, index):
    x = state + index.to(tl.uint32, bitcast=True)
    x = scrambled(x ^ (x >> 16))
    return x ^ (x >> 16)


@triton.jit
def dropout_of(seeds, request, threshold):
    query_seed, key_seed = tl.load(seeds).to(tl.uint32, bitcast=True), tl.load(seeds + 1).to(tl.uint32, bitcast=True)
    return Dropout(absorbed(query_seed, request), absorbed(key_seed, request), threshold.to(tl.uint32))


@triton.jit
def is_kept(dropout, h, q_idx, kv_idx):
    """Queries and keys are hashed by themselves, which leaves each pair two multiplications."""
    of_query, of_key = absorbed(absorbed(dropout.query_seed, h), q_idx), absorbed(dropout.key_seed, kv_idx)
    return scrambled(of_query ^ of_key) >= dropout.threshold
