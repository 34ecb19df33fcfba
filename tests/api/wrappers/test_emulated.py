"""What only the wrappers ask of the compiled kernels, in the emulator. TEST_EMULATED=1 gives it all the other tests."""

import random

import pytest
import torch

from tests.api.wrappers.batches import Batch, flat, ints, random_tree
from tests.api.wrappers.marks import emulated_ampere, emulated_cuda
from tests.api.wrappers.reference import verify

PREFILLS = ((150, 300), (0, 50), (2, 0), (70, 33))
DECODES = ((1, 900), (1, 0), (1, 17))


@emulated_cuda
@pytest.mark.parametrize(("kind", "lengths"), [("paged", PREFILLS), ("decode", DECODES)], ids=["paged", "decode"])
def test_pages_in_one_list(backend, kind, lengths):
    """The list has junk at both ends, which a kernel must not follow."""
    batch, junk = Batch(lengths, layout="HND"), ints([2**30, -1, -7])
    names = ("indptr", "indices") if kind == "decode" else ("paged_kv_indptr", "paged_kv_indices")
    given = dict(zip(names, (batch.page_indptr + 3, torch.cat((junk, batch.indices, junk))), strict=True))
    verify(batch, batch.run(kind, **given, **{} if kind == "decode" else {"causal": True}), causal=True)


@emulated_cuda
def test_draft_trees(backend):
    rng = random.Random(0)
    masks = [random_tree(rng, 16, cached) for cached in (700, 127, 0)]
    batch = Batch(tuple(mask.shape for mask in masks))
    verify(batch, batch.run("paged", custom_mask=flat(masks)), masks=masks)


@emulated_ampere
def test_rope_with_offsets(backend):
    batch, settings = Batch(PREFILLS), {"causal": True, "pos_encoding_mode": "ROPE_LLAMA", "rope_theta": 5e5}
    offsets = {
        "q_rope_offset": torch.randint(100_000, (sum(batch.queries),), generator=batch.random).int(),
        "k_rope_offset": ints([99_000, 0, 5, 12]),
    }
    result = batch.planned("paged", **settings).run(*batch.inputs("paged"), return_lse=True, **offsets)
    verify(batch, result, **settings, **offsets)
