"""Custom masks, draft trees, and hooks in the wrappers."""

import random

import pytest
import torch

import jitattn
from tests.api.wrappers.batches import DECODES, Batch, flat, packed, random_tree, tree_mask
from tests.api.wrappers.marks import compiled
from tests.api.wrappers.reference import verify


def given_as(form, masks, device):
    return (
        {"packed_custom_mask": packed(masks).to(device)}
        if form == "packed"
        else {"custom_mask": flat(masks).to(device)}
    )


@pytest.mark.parametrize(("kind", "form"), [("ragged", "packed"), ("paged", "boolean")])
def test_a_mask_replaces_causal(backend, lengths, kind, form):
    batch = Batch(lengths, backend.device)
    masks = batch.random_masks()
    masks[0][2] = False
    verify(batch, batch.run(kind, causal=True, **given_as(form, masks, batch.device)), masks=masks)


@pytest.mark.parametrize("settings", [{"window_left": 2}, {"pos_encoding_mode": "ALIBI"}], ids=str)
def test_other_settings_apply_with_a_mask_from_the_host(backend, lengths, settings):
    batch = Batch(lengths, backend.device)
    masks = batch.random_masks()
    verify(batch, batch.run("paged", causal=True, custom_mask=flat(masks), **settings), masks=masks, **settings)


def test_the_first_entry_is_the_lowest_bit():
    batch, mask = Batch(((2, 5), (2, 5))), torch.tensor([0xEF, 0x03] * 2, dtype=torch.uint8)
    ignored = torch.zeros(20, dtype=torch.bool)
    verify(batch, batch.run("ragged", packed_custom_mask=mask, custom_mask=ignored), causal=True)


def test_a_mask_may_keep_its_axes_if_the_last_is_the_keys():
    batch = Batch(((3, 5), (0, 9), (3, 5)))
    masks = batch.random_masks()
    stacked = torch.stack(masks[::2])
    for mask in (stacked, stacked.flatten(0, 1), stacked.view(1, -1), stacked.mT.contiguous().mT):
        verify(batch, batch.run("ragged", custom_mask=mask), masks=masks)
    with pytest.raises(ValueError, match=r"custom_mask has shape \(2, 5, 3\), whose last axis is not the keys"):
        batch.planned("ragged", custom_mask=stacked.mT)


def test_true_need_not_be_one():
    batch = Batch()
    masks = batch.random_masks()
    verify(batch, batch.run("ragged", custom_mask=(flat(masks).byte() * 6).view(torch.bool)), masks=masks)


def test_a_tree_is_forgotten_by_the_next_plan(backend):
    """With q = 0 and value j equal to j, a row is the mean of the positions that it sees."""
    batch = Batch(((4, 8),), backend.device)
    batch.qs[0].zero_()
    batch.vs[0][:] = torch.arange(8)[:, None, None]
    wrapper = batch.planned("paged", custom_mask=tree_mask([-1, 0, 0, 1], 4).to(batch.device))
    assert wrapper.run(*batch.inputs("paged"))[:, 0, 0].tolist() == pytest.approx([2, 2.5, 8 / 3, 22 / 7], abs=4e-3)
    batch.planned("paged", wrapper, causal=True)
    assert wrapper.run(*batch.inputs("paged"))[:, 0, 0].tolist() == pytest.approx([2, 2.5, 3, 3.5], abs=4e-3)


def test_trees_over_long_caches(backend):
    rng, cached = random.Random(0), (4096, 1023, 130, 0) if backend.device == "cuda" else (256, 127)
    masks = [random_tree(rng, 16, keys) for keys in cached]
    batch = Batch(tuple(mask.shape for mask in masks), backend.device)
    verify(batch, batch.run("paged", custom_mask=flat(masks).to(batch.device)), masks=masks)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("form", ["boolean", "packed"])
def test_kernels_are_told_exactly_the_first_hidden_key(device, form):
    """Too late a key would lose part of the mask, and too early a one the speed of a tree."""
    rng = random.Random(1)
    for seed in range(60):
        lengths = tuple((rng.randrange(5), rng.choice((0, 1, 7, 8, 9, 30, 64))) for _ in range(rng.randrange(1, 5)))
        batch = Batch(lengths, device, heads=1, kv_heads=1, head_dim=8, seed=seed)
        masks = [torch.rand(pair, generator=batch.random) >= rng.choice((0, 0.02, 0.3, 1)) for pair in lengths]
        wanted = [[*mask.all(0).tolist(), False].index(False) for mask in masks]
        assert batch.planned("ragged", **given_as(form, masks, device))._attention.batch.mask.starts.tolist() == wanted


@compiled
def test_bits_past_2_to_the_32(backend):
    batch = Batch(((65_544, 65_544), (3, 70)), "cuda", heads=1, kv_heads=1)
    small = Batch(((3, 70),), "cuda", heads=1, kv_heads=1)
    batch.qs[1], batch.ks[1], batch.vs[1], masks = small.qs[0], small.ks[0], small.vs[0], small.random_masks()
    mask = torch.cat((torch.full((65_544**2 // 8,), 255, dtype=torch.uint8, device="cuda"), packed(masks).cuda()))
    verify(small, batch.run("ragged", packed_custom_mask=mask)[0][-3:], masks=masks)


def biased(table):
    return lambda score, b, h, q_idx, kv_idx: score + table[b, h] * (q_idx - kv_idx) / 64


def striped(b, h, q_idx, kv_idx):
    return (kv_idx + q_idx + b + h) % 3 != 0


@pytest.mark.parametrize("kind", ["ragged", "decode"])
def test_hooks_are_told_the_request_and_the_position(backend, lengths, kind):
    batch = Batch(DECODES if kind == "decode" else lengths, backend.device)
    table = batch.normal(len(batch.lengths), batch.heads)
    result = batch.run(kind, score_mod=biased(table.to(batch.device)), mask_mod=striped)
    verify(batch, result, score_mod=biased(table), mask_mod=striped)


def test_a_mask_mod_counts_where_the_custom_mask_hides_nothing(backend):
    masks = [tree_mask([-1, 0, 0, 1], 256)]
    batch = Batch(((4, 260),), backend.device)
    verify(batch, batch.run("paged", custom_mask=flat(masks), mask_mod=striped), masks=masks, mask_mod=striped)


def test_sigmoid_attention_sees_the_whole_of_alibi(backend, lengths):
    batch = Batch(lengths, backend.device)
    settings = {"causal": True, "pos_encoding_mode": "ALIBI", "softmax": False}
    settings["score_mod"] = lambda score, b, h, q_idx, kv_idx: torch.sigmoid(score - 4)
    verify(batch, batch.planned("paged", **settings).run(*batch.inputs("paged")), **settings)


def test_a_block_mask(backend):
    def recent(b, h, q_idx, kv_idx):
        return (q_idx // 64 == kv_idx // 64) | (kv_idx < 5)

    batch = Batch(((40, 200), (40, 70)), backend.device)
    block_mask = jitattn.create_block_mask(recent, None, None, 256, 256, batch.device, BLOCK_SIZE=64)
    verify(batch, batch.run("paged", causal=True, block_mask=block_mask), causal=True, mask_mod=recent)


def test_hooks_for_one_run():
    batch = Batch()
    wrapper, inputs, table = batch.planned("paged", mask_mod=striped), batch.inputs("paged"), batch.normal(6, 4)
    verify(batch, wrapper.run(*inputs, score_mod=biased(table)), score_mod=biased(table), mask_mod=striped)
    verify(batch, wrapper.run(*inputs, mask_mod=None))
    verify(batch, wrapper.run(*inputs), mask_mod=striped)
