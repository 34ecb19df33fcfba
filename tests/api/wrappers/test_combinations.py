"""Random mixes of all the settings, through a wrapper that is planned again and again."""

import random

import pytest
import torch

from tests.api.wrappers.batches import FP8, WRAPPERS, Batch, flat, packed, workspace
from tests.api.wrappers.reference import verify
from tests.api.wrappers.test_graphs import POOL, for_graphs


@pytest.mark.parametrize("graph_mode", [False, True])
@pytest.mark.parametrize("kind", WRAPPERS)
def test_no_setting_is_lost_or_left_over(kind, graph_mode):
    rng = random.Random(f"{kind} {graph_mode}")
    wrapper = for_graphs(kind) if graph_mode else WRAPPERS[kind](workspace())
    for seed in range(25):
        queries = [1] * 3 if kind == "decode" else [rng.randrange(5) if seed else 4 for _ in range(2)] + [4]
        lengths = tuple((each, rng.choice((0, 1, 6, 40))) for each in queries)
        batch = Batch(lengths, heads=6, page_size=rng.choice((7, 16)), kv_dtype=rng.choice((None, FP8)), seed=seed)
        assert len(batch.indices) <= POOL
        settings = {
            "pos_encoding_mode": rng.choice(("NONE", "ALIBI", "ROPE_LLAMA")),
            "window_left": rng.choice((-1, 0, 5)),
            "logits_soft_cap": rng.choice((None, 2.0)),
            "sm_scale": rng.choice((None, 0.2)),
        }
        masks, tables = None, {}
        if kind != "decode":
            settings["causal"] = rng.random() < 0.5
            if rng.random() < 0.5:
                masks = batch.random_masks()
                tables = rng.choice(({"custom_mask": flat(masks)}, {"packed_custom_mask": packed(masks)}))
        tables |= {name: each.clone() for name, each in batch.arguments(kind).items() if torch.is_tensor(each)}
        batch.planned(kind, wrapper, **settings, **tables)
        for table in tables.values():
            table.zero_()

        given = {name: rng.choice((0.5, 1.0, 2.0)) for name in ("q_scale", "k_scale", "v_scale") if rng.random() < 0.5}
        if kind != "ragged" and rng.random() < 0.5:
            given["sinks"] = 3 * batch.normal(batch.heads)
        verify(batch, wrapper.run(*batch.inputs(kind), return_lse=True, **given), masks=masks, **settings, **given)
