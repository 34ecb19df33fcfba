"""Seeded random combinations of all the arguments."""

import random
from dataclasses import replace

import pytest

from tests.support.backends import EMULATED, INTERPRETER, NATIVE, TORCH, for_cases
from tests.support.case import FP8, Case
from tests.support.check import check

EVERY_MASK = ("full", "causal", "local")

# Kernels that other tests compile anyway, with the masks that they do it for.
KERNELS = [
    ({}, EVERY_MASK),
    ({"dtype": "float16"}, EVERY_MASK),
    ({"softcap": 20.0}, ["causal"]),
    ({"group": 5}, ["causal"]),
    ({"head_dim": 64, "group": 8}, ["local"]),
    ({"head_dim": 256, "group": 2, "softcap": 50.0}, ["local"]),
    ({"page_size": 16}, EVERY_MASK),
    ({"page_size": 1}, ["causal", "local"]),
    ({"page_size": 19}, ["causal"]),
    ({"page_size": 16, "kv_dtype": FP8}, ["causal"]),
    ({"page_size": 16, "dtype": FP8}, ["causal"]),
    ({"page_size": 64, "qv": True, "head_dim": 64, "head_dim_v": 512, "group": 16}, ["causal"]),
]


def listed_kernel(rng):
    fields, masks = rng.choice(KERNELS)
    return fields, rng.choice(masks)


def any_kernel(rng):
    dtype, head_dim = rng.choice(["bfloat16", "float16", FP8]), rng.choice([32, 48, 64])
    return {
        "dtype": dtype,
        "kv_dtype": rng.choice([dtype, dtype, FP8]),
        "head_dim": head_dim,
        "head_dim_v": rng.choice([head_dim, head_dim, 80]),
        "group": rng.choice([1, 2, 3, 8]),
        "softcap": rng.choice([0.0, 0.0, 8.0]),
        "page_size": rng.choice([0, 0, 0, 1, 5, 16]),
        "qv": rng.random() < 0.2,
    }, rng.choice(EVERY_MASK)


def random_case(seed, draw_kernel, most_queries, most_keys):
    rng = random.Random(seed)

    def sometimes(*values, otherwise):
        return rng.choice(values) if rng.random() < 0.35 else otherwise

    def up_to(most):
        """Small values are as likely as large ones, and 0 and 1 are common."""
        return int((most + 2) ** rng.random()) - 1 if rng.random() < 0.6 else rng.randint(0, most)

    kernel, mask = draw_kernel(rng)
    kernel = Case(**kernel)
    function = rng.choice(["varlen", "kvcache"] * 2 + ([] if kernel.page_size else ["dense"]))
    batch, packed_q = rng.randint(1, 5), rng.random() < 0.7
    lengths = [(up_to(most_queries), up_to(most_keys)) for _ in range(batch)]
    if function == "dense":
        lengths = lengths[:1] * batch
    elif function == "kvcache" and not packed_q:
        lengths = [(lengths[0][0], keys) for _, keys in lengths]

    views = ["sliced", "heads_first", "side_by_side", "misaligned", "spaced"]
    fields = {
        "kv_heads": rng.randint(1, 3),
        "causal": mask == "causal",
        "scale": sometimes(0.03, 0.2, -0.1, otherwise=None),
        "descales": rng.choice(["", "per_head", "expanded"]),
        "lse": rng.random() < 0.7,
        "out": rng.random() < 0.7,
        "views": sometimes(*views, *["halves"] * (kernel.value_dim == kernel.head_dim), otherwise="contiguous"),
        "poison": sometimes(float("inf"), otherwise=float("nan")),
        "options": (("num_splits", rng.choice([0, 1, 3])),),
    }
    if mask == "local":
        window = (sometimes(-1, otherwise=up_to(most_keys)), sometimes(-1, 0, otherwise=up_to(most_queries)))
        chunk = 1 + up_to(most_keys) if window[0] < 0 or rng.random() < 0.2 else 0
        fields |= {"causal": rng.random() < 0.5, "window": window, "chunk": chunk}
    if function != "dense":
        fields |= {
            "packed_q": packed_q,
            "spare_k": sometimes(1, 50, otherwise=0),
            "total_q": sometimes(batch * most_queries, otherwise=0),
            "max_seqlen": sometimes("absent", "inflated", otherwise="exact"),
            "sinks": sometimes("bfloat16", "float32", otherwise=""),
            "alibi": sometimes("per_head", "per_request", "", otherwise=""),
        }
    if function == "varlen":
        fields |= {"packed_k": rng.random() < 0.7, "spare_q": sometimes(1, 9, otherwise=0)}
    if function == "kvcache":
        fields |= {"batch_idx": rng.random() < 0.4, "leftpad": sometimes((up_to(99), up_to(99)), otherwise=())}
        if rng.random() < 0.5:
            fields["appended"] = rng.choice([tuple(queries for queries, _ in lengths), (up_to(most_queries),)])
            if rng.random() < 0.6:
                fields |= {
                    "rotary_dim": rng.choice([16, 32]),
                    "rotary_interleaved": rng.random() < 0.5,
                    "rotary_seqlens": rng.random() < 0.3,
                }
    return replace(kernel, lengths=tuple(lengths), function=function, seed=seed, **fields)


@for_cases([random_case(seed, listed_kernel, 300, 1200) for seed in range(150)], (*NATIVE, *EMULATED))
@pytest.mark.sampled(every=7)
def test_combinations_on_common_kernels(backend, case):
    check(case, backend.device)


@for_cases([random_case(seed, any_kernel, 12, 90) for seed in range(60)], [TORCH, INTERPRETER])
@pytest.mark.sampled(every=7)
def test_combinations_where_nothing_is_compiled(backend, case):
    check(case, backend.device)
