"""`attn_implementation="jitattn"` against `eager`, in float32 on a CPU."""

import contextlib

import pytest
import torch
import transformers
from torch.testing import assert_close

from jitattn.integrations.transformers import attention, masks
from tests.integrations.models import (
    BATCHES,
    CHUNKED,
    CLOSE,
    DECODERS,
    POSITIONS,
    SIZES,
    WINDOW,
    bart,
    batch,
    build,
    decoder,
    generated,
    modernbert,
    under,
)

pytestmark = pytest.mark.usefixtures("no_gradients")


def assert_like_eager(model, inputs, where=...):
    got, want = (under(name, model)(**inputs)[0] for name in ("jitattn", "eager"))
    assert got.isfinite().all()
    assert_close(got[where], want[where], **CLOSE)


def assert_generates_like_eager(model, inputs, **options):
    got, want = (generated(under(name, model), inputs, **options) for name in ("jitattn", "eager"))
    assert_close(got, want, **CLOSE)


@pytest.mark.parametrize("padding", ["unpadded", "left", "right", "both"])
@pytest.mark.parametrize("family", DECODERS)
def test_a_forward_pass(family, padding, falls_back):
    inputs = batch(*BATCHES[padding])
    with falls_back(None):
        assert_like_eager(decoder(family), inputs, inputs["attention_mask"].bool())


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["unpadded", "left", "short"])
@pytest.mark.parametrize("family", DECODERS)
def test_generation(family, padding, cache, falls_back):
    with falls_back(None):
        assert_generates_like_eager(decoder(family), batch(*BATCHES[padding]), cache_implementation=cache)


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"prefill_chunk_size": 4}, {"use_cache": False}], ids=str)
def test_other_ways_to_generate(options, falls_back):
    with falls_back(None):
        assert_generates_like_eager(decoder("gemma2"), batch("xxxxxxxxxxx", ".....xxxxxx"), **options)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_static_cache_without_a_mask_is_cut_to_what_it_holds(family):
    model, ids = decoder(family), batch(*BATCHES["unpadded"])["input_ids"]
    cache = transformers.StaticCache(model.config, max_cache_len=20)
    steps = [model(part, past_key_values=cache).logits for part in ids.split((4, 1, 5, 1), 1)]
    assert_close(torch.cat(steps, 1), under("eager", model)(ids).logits, **CLOSE)


@pytest.mark.parametrize("form", ["positions", "positions_and_cache", "offsets", "two_rows", "weights"])
@pytest.mark.parametrize("family", DECODERS)
def test_packed_sequences_do_not_see_each_other(family, form, falls_back):
    model, ids = decoder(family), batch("x" * 14)["input_ids"]
    offsets = torch.tensor([0, 9, 10, 14])
    stated = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 9, "max_length_k": torch.tensor(9)}
    options = {
        "positions": {"position_ids": POSITIONS, "use_cache": False},
        "positions_and_cache": {"position_ids": POSITIONS},
        "offsets": stated,  # rotary scores depend only on distances
        "two_rows": {"position_ids": POSITIONS, "use_cache": False},
        "weights": stated | {"output_attentions": True},
    }[form]
    with falls_back("output_attentions" if form == "weights" else None):
        got = model(ids.expand(2, -1) if form == "two_rows" else ids, **options).logits
    want = torch.cat([under("eager", model)(part).logits for part in ids.split((9, 1, 4), 1)], 1)
    assert_close(got, want.expand_as(got), **CLOSE)


def each_alone(model, ids, positions):
    parts = zip(ids.split((9, 1, 4), 1), positions.split((9, 1, 4), 1), strict=True)
    return torch.cat([under("eager", model)(part, position_ids=places)[0] for part, places in parts], 1)


@pytest.mark.parametrize(
    "options", [{}, {"use_cache": False}, {"attention_mask": torch.ones(1, 14)}], ids=["cache", "none", "ones"]
)
@pytest.mark.parametrize("first", [0, 2])
@pytest.mark.parametrize("family", ["llama", "gemma2", "bert"])
def test_a_row_is_cut_at_its_least_position(family, first, options, falls_back):
    is_encoder, ids = family == "bert", batch("x" * 14)["input_ids"]
    model = build(family, transformers.AutoModel, **SIZES, initializer_range=0.15) if is_encoder else decoder(family)
    with falls_back(None):
        got = model(ids, position_ids=POSITIONS + first, **options)[0]
    assert_close(got, each_alone(model, ids, POSITIONS + first), **CLOSE)


def test_each_row_has_its_own_least_position():
    model, ids = decoder("llama"), batch("x" * 14, "x" * 14)["input_ids"]
    positions = torch.cat((POSITIONS + 2, POSITIONS + 5))
    assert_close(model(ids, position_ids=positions).logits, each_alone(model, ids, positions), **CLOSE)


@pytest.mark.parametrize("rows", [["..xxxxxxxxxxxx"], ["xxxxxxxxxxxx.."], ["xx.xxxxxxxxxxx"], ["x" * 14] * 2], ids=str)
def test_no_row_is_cut_under_padding_or_a_mask_of_several_rows(rows):
    inputs = batch(*rows) | {"position_ids": POSITIONS + 2}
    assert_like_eager(decoder("gemma2"), inputs, inputs["attention_mask"].bool())


@pytest.mark.parametrize("mask", ["none", "causal", "overlay", "overlay_and_ones"])
@pytest.mark.parametrize(
    ("positions", "lengths"),
    [
        ([[2, 3, 4, 2, 3, 2]], (3, 2, 1)),
        ([[4, 5, 1, 2, 3, 4]], (2, 4)),
        ([[2, 3, 7, 8, 3, 4]], (6,)),
        ([[[0, 0, 0, 0, 0, 1]], [[0, 0, 1, 1, 0, 1]], [[0, 1, 0, 1, 0, 1]]], (4, 2)),
        ([[[0, 0], [0, 1], [0, 0], [0, 1], [1, 0], [1, 1]]], (6,)),
    ],
    ids=["least", "late_least", "jumps", "an_image_in_m_rope", "coordinates_of_patches"],
)
def test_where_a_layer_s_positions_cut(positions, lengths, mask):
    x, given = torch.randn(1, 2, 6, 16), {"batch_size": 1, "q_length": 6, "kv_length": 6}
    if mask.startswith("overlay"):
        given["mask_function"] = lambda b, h, q_idx, kv_idx: kv_idx <= q_idx
        given["attention_mask"] = torch.ones(1, 6, dtype=torch.bool) if mask.endswith("ones") else None
    made = None if mask == "none" else masks.make_mask(**given)
    out, _ = attention.attend(torch.nn.Module(), x, x, x, made, position_ids=torch.tensor(positions), is_causal=True)
    want = [
        torch.nn.functional.scaled_dot_product_attention(*[part] * 3, is_causal=True) for part in x.split(lengths, 2)
    ]
    assert_close(out.transpose(1, 2), torch.cat(want, 2), **CLOSE)


def gemma_4():
    kinds = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
    inputs = {"vocab_size_per_layer_input": 97, "hidden_size_per_layer_input": 8}
    return decoder("gemma4_text", **kinds, **inputs, num_kv_shared_layers=2, global_head_dim=32, sliding_window=WINDOW)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_layers_that_share_keys_generate(cache, falls_back):
    with falls_back(None):
        assert_generates_like_eager(gemma_4(), batch(*BATCHES["left"]), tokens=2, cache_implementation=cache)


@pytest.mark.parametrize("kept", [0, 6])
@pytest.mark.parametrize("form", ["gaps", "positions", "offsets"])
def test_layers_that_share_keys_take_the_last_queries(form, kept, falls_back):
    model, inputs = gemma_4(), batch("x" * 14, "xx..xxxxxxxxxx")
    if form != "gaps":
        inputs = {"input_ids": inputs["input_ids"], "position_ids": POSITIONS}
    offsets = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 9, 10, 14, 23, 24, 28]))
    with falls_back(None):
        got = model(**inputs, **offsets if form == "offsets" else {}, logits_to_keep=kept).logits
    assert_close(got, under("eager", model)(**inputs, use_cache=False).logits[:, -kept:], **CLOSE)


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_an_exported_model_serves_other_padding_and_packing(family, falls_back):
    if family == "bert":
        model = build(family, transformers.AutoModel, **SIZES, initializer_range=0.15)
        example, other = batch("xxxxxx"), batch("xxxx..")
    else:
        model, other = decoder(family, use_cache=False), {**batch("x" * 14), "position_ids": POSITIONS}
        del other["attention_mask"]
        example = other | {"position_ids": torch.arange(14)[None]}
    with falls_back(None):
        exported = torch.export.export(model, (), example).module()
    assert_close(exported(**other)[0], under("eager", model)(**other)[0], **CLOSE)


def test_a_model_is_exported_with_gradients_on(falls_back):
    model, ids = build("bert", transformers.AutoModel, **SIZES | {"num_hidden_layers": 1}), batch("xxxx")["input_ids"]
    with torch.enable_grad(), falls_back(None):
        exported = torch.export.export(model, (ids,)).module()
    assert_close(exported(ids)[0], under("eager", model)(ids)[0], **CLOSE)


@pytest.mark.parametrize("padding", ["unpadded", "left", "right", "both"])
def test_an_encoder(padding, falls_back):
    model = build("bert", transformers.AutoModel, **SIZES, initializer_range=0.15)
    with falls_back(None):
        assert_like_eager(model, batch(*BATCHES[padding]))


@pytest.mark.parametrize("padding", ["unpadded", "left", "right", "both"])
def test_an_encoder_with_a_two_way_window(padding, falls_back):
    model, inputs = modernbert(), batch(*BATCHES[padding])
    with falls_back(None):
        assert_like_eager(model, inputs, inputs["attention_mask"].bool())


def test_a_mask_that_no_layer_uses_is_no_reason_to_fall_back(falls_back):
    experts = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    with falls_back(None):  # it also makes a mask for a window of 0
        assert_like_eager(decoder("qwen2_moe", **experts), batch(*BATCHES["unpadded"]))


def test_a_decoder_that_is_told_not_to_be_causal(falls_back):
    with falls_back(None):
        assert_like_eager(decoder("llama", is_causal=False), batch(*BATCHES["right"]))


def test_a_vision_encoder_which_makes_no_mask(falls_back):
    model = build("vit", transformers.AutoModel, **SIZES, image_size=8, patch_size=2, initializer_range=0.15)
    with falls_back(None):
        assert_like_eager(model, {"pixel_values": torch.randn(2, 3, 8, 8)})


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_cross_attention(cache, falls_back):
    with falls_back(None):
        assert_generates_like_eager(bart(), batch(*BATCHES["right"]), cache_implementation=cache)


def test_chunks_before_and_after_the_cache_drops_the_first(falls_back):
    model, inputs = decoder("llama4_text", **CHUNKED), batch(*BATCHES["left"])
    with falls_back(None):
        assert_like_eager(model, inputs, inputs["attention_mask"].bool())
        assert_generates_like_eager(model, inputs)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
def test_padding_between_tokens(family, cache, falls_back):
    with falls_back(None):
        inputs = batch("xxxxxxxx", ".xx..xxx")
        assert_generates_like_eager(decoder(family), inputs, tokens=3, cache_implementation=cache)


def test_the_weights_are_returned_when_asked_for(falls_back):
    model, inputs = decoder("gpt_oss"), batch(*BATCHES["unpadded"]) | {"output_attentions": True}
    with falls_back("output_attentions"):
        assert_close(model(**inputs).attentions, under("eager", model)(**inputs).attentions, **CLOSE)


def test_dropout_is_not_dropped(falls_back):
    model, inputs = decoder("llama", attention_dropout=0.5).train(), batch(*BATCHES["unpadded"])
    with falls_back(None):
        assert not torch.allclose(model(**inputs).logits, model(**inputs).logits, **CLOSE)


@pytest.mark.parametrize("weights", [False, True])
@pytest.mark.parametrize("causal", [False, True])
def test_without_a_mask_the_keywords_count(causal, weights):
    q, k, v = torch.randn(2, 4, 3, 16), torch.randn(2, 4, 9, 16), torch.randn(2, 4, 9, 16)
    distance = torch.arange(6, 9)[:, None] - torch.arange(9)
    visible = (distance.abs() < 2) & ((distance >= 0) | (not causal))
    keywords = {"is_causal": causal, "sliding_window": 2, "output_attentions": weights}
    out, _ = attention.attend(torch.nn.Module(), q, k, v, None, **keywords)
    assert_close(out.transpose(1, 2), torch.nn.functional.scaled_dot_product_attention(q, k, v, visible), **CLOSE)


@pytest.mark.parametrize(("family", "fields"), [("bloom", {"n_layer": 1}), ("xglm", {"num_layers": 1, "d_model": 32})])
def test_a_model_that_applies_its_own_mask_raises(family, fields):
    with pytest.raises((NotImplementedError, AttributeError), match="attn_implementation='sdpa' or 'eager'"):
        build(family, vocab_size=97, **fields)(batch("xxxx")["input_ids"])


def test_what_cannot_fall_back_raises():
    model, inputs = decoder("llama"), batch(*BATCHES["left"])
    offsets = torch.tensor([0, 33])
    with pytest.raises(NotImplementedError, match=r"block_indices .* chosen blocks"):
        model(**inputs, block_indices=offsets)
    with pytest.raises(ValueError, match=r"indices is torch.int64 of shape \(2,\)"):
        model(**inputs, indices=offsets)
    with pytest.raises(ValueError, match="cu_seq_lens_q is given with padding"):
        model(**inputs, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
    with pytest.raises(ValueError, match="both or neither"):
        model(**inputs, cu_seq_lens_q=offsets)
    with pytest.raises(ValueError, match="packed, but the cache is static"):
        cache = transformers.StaticCache(model.config, max_cache_len=20)
        model(batch("x" * 14)["input_ids"], position_ids=POSITIONS, past_key_values=cache)
    x = torch.randn(1, 1, 5, 16)
    with pytest.raises(ValueError, match="has 5 queries and 5 keys"):
        attention.attend(model, x, x, x, masks.make_mask(batch_size=1, q_length=4, kv_length=4))


@pytest.mark.parametrize("padding", ["left", "right"])
def test_gradients(padding):
    model, inputs = decoder("gpt_oss"), batch(*BATCHES[padding])

    def gradients(name):
        with torch.enable_grad():
            loss = under(name, model)(**inputs).logits[inputs["attention_mask"].bool()].square().mean()
            return torch.autograd.grad(loss, list(model.parameters()))

    assert_close(gradients("jitattn"), gradients("eager"), **CLOSE)


def test_autocast():
    model, inputs = decoder("llama"), batch(*BATCHES["left"])
    want = model(**inputs).logits[:, -1]
    with torch.autocast("cpu", torch.bfloat16):
        errors = [(under(name, model)(**inputs).logits[:, -1] - want).abs().mean() for name in ("jitattn", "eager")]
    assert errors[0] < 2 * errors[1]


@pytest.mark.parametrize(
    ("family", "fields"), [("llama", {"num_hidden_layers": 1}), ("gemma2", {"sliding_window": 14})], ids=["one", "two"]
)
@pytest.mark.sampled(every=2)
def test_compiled_decoding_does_not_break_the_graph_with_either_number_of_masks(family, fields):
    model, inputs, graphs = decoder(family, **fields), batch(*BATCHES["left"]), []
    config = transformers.CompileConfig(
        fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph, mode=None
    )
    config._compile_all_devices = True
    torch.compiler.reset()
    steps = 5 if family == "llama" else 2  # transformers compiles a sliding cache's step anew for its lengths
    got = generated(model, inputs, steps, cache_implementation="static", compile_config=config)
    assert len(graphs) == 1
    assert "jitattn.attend" in graphs[0].code
    assert_close(got, generated(under("eager", model), inputs, steps), **CLOSE)


def test_a_compiled_forward_pass_is_one_graph_and_drops_no_packing():
    model, ids, offsets = decoder("llama"), batch("x" * 14)["input_ids"], torch.tensor([0, 9, 10, 14])
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    plain = compiled(ids, position_ids=torch.arange(14)[None]).logits
    for first in (0, 2):
        with pytest.raises(RuntimeError, match="Pass cu_seq_lens_q"):
            compiled(ids, position_ids=POSITIONS + first)
    packed = compiled(ids, position_ids=POSITIONS, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).logits
    assert_close(plain, under("eager", model)(ids).logits, **CLOSE)
    assert_close(packed, model(ids, position_ids=POSITIONS, use_cache=False).logits, **CLOSE)


def test_a_compiled_encoder_is_one_graph():
    model, ids = build("bert", transformers.AutoModel, **SIZES | {"num_hidden_layers": 1}), batch("xxxx")["input_ids"]
    torch.compiler.reset()
    got = torch.compile(model, backend="eager", fullgraph=True)(ids)[0]
    assert_close(got, under("eager", model)(ids)[0], **CLOSE)


@pytest.mark.exhaustive
def test_a_compiled_forward_pass_with_padding_and_a_window():
    model, inputs = decoder("gemma2"), batch(*BATCHES["left"])
    torch.compiler.reset()
    got = torch.compile(model, backend="eager")(**inputs).logits
    assert_close(got[:, -1], under("eager", model)(**inputs).logits[:, -1], **CLOSE)


def test_a_pretrained_model_generates_the_same_tokens(falls_back):
    for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"):
        with contextlib.suppress(OSError):
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
            model = transformers.AutoModelForCausalLM.from_pretrained(
                name, attn_implementation="jitattn", dtype=torch.float32
            )
            break
    else:
        pytest.skip("needs the Hugging Face hub")
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer(["The capital of France is", "One, two, three, four, five,"], padding=True, return_tensors="pt")
    assert not inputs["attention_mask"].all()
    with falls_back(None):
        tokens, logits = generated(model, inputs, tokens=4)
    want_tokens, want_logits = generated(under("eager", model), inputs, tokens=4)
    assert tokens.tolist() == want_tokens.tolist()
    assert_close(logits, want_logits, atol=1e-3, rtol=1e-4)
