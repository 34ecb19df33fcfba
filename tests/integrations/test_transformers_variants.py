"""`register`, against each sequence run alone, in float32 on a CPU."""

import re

import pytest
import torch
import transformers
from torch.testing import assert_close

import jitattn
from jitattn.integrations.transformers import attention, register
from tests.integrations.models import (
    BATCHES,
    CHUNKED,
    CLOSE,
    DECODERS,
    POSITIONS,
    SIZES,
    bart,
    batch,
    build,
    decoder,
    generated,
    modernbert,
)
from tests.integrations.variant import alone, hooks_for, with_hooks
from tests.support.backends import INTERPRETER

pytestmark = pytest.mark.usefixtures("no_gradients")

STEPS = 5


def assert_generates_as_alone(model, inputs, only=None, **options):
    real = inputs["attention_mask"].bool()
    hooks = hooks_for(len(real), int(real.sum(1).max()) + STEPS - 1)
    hooks = {only: hooks[only]} if only else hooks
    tokens, logits = generated(with_hooks(hooks, model), inputs, STEPS, **options)
    for row, (prompt, new) in enumerate(zip(inputs["input_ids"], tokens[:, -STEPS:-1], strict=True)):
        want = alone(model, hooks, torch.cat((prompt[real[row]], new)), row)
        assert_close(logits[row], want[-STEPS:], **CLOSE)


def assert_runs_as_alone(model, inputs, **options):
    real = inputs["attention_mask"].bool()
    hooks = hooks_for(len(real), int(real.sum(1).max()))
    got = with_hooks(hooks, model)(**inputs, position_ids=(real.cumsum(1) - 1).clamp(min=0), **options)[0]
    assert got.isfinite().all()
    for row, ids in enumerate(inputs["input_ids"]):
        assert_close(got[row, real[row]], alone(model, hooks, ids[real[row]], row), **CLOSE)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["left", "short"])
@pytest.mark.parametrize("family", DECODERS)
def test_cached_generation(family, padding, cache, falls_back):
    with falls_back(None):
        assert_generates_as_alone(decoder(family), batch(*BATCHES[padding]), cache_implementation=cache)


@pytest.mark.parametrize(
    "options",
    [{"use_cache": False}, {"prefill_chunk_size": 4}, {"only": "score_mod"}, {"only": "mask_mod"}],
    ids=str,
)
def test_other_ways_to_generate(options, falls_back):
    with falls_back(None):
        assert_generates_as_alone(decoder("gemma2"), batch("xxxxxxxxxxx", ".....xxxxxx"), **options)


@pytest.mark.exhaustive
def test_compiled_generation():
    config = transformers.CompileConfig(fullgraph=True, backend="eager", mode=None)
    config._compile_all_devices = True
    torch.compiler.reset()
    model = decoder("llama", num_hidden_layers=1)
    assert_generates_as_alone(model, batch(*BATCHES["left"]), cache_implementation="static", compile_config=config)


@pytest.mark.parametrize("backend", [INTERPRETER], indirect=True, ids=["interpreter"])
def test_a_kernel_runs_the_hooks(backend):
    model, hooks, inputs = decoder("mistral", num_hidden_layers=1).half(), hooks_for(2, 9), batch("x" * 8, "...xxxxx")
    tokens, logits = generated(with_hooks(hooks, model), inputs, 2)
    for row, start in enumerate((0, 3)):
        want = alone(model.float(), hooks, tokens[row, start:-1], row)
        assert_close(logits[row], want[-2:], atol=2e-2, rtol=0)


@pytest.mark.parametrize("weights", [False, True])
@pytest.mark.parametrize("cache", [transformers.DynamicCache, transformers.StaticCache])
def test_a_cache_without_a_mask(cache, weights):
    model, hooks, ids = decoder("gemma2"), hooks_for(2, 11), batch(*BATCHES["unpadded"])["input_ids"]
    cache = cache(config=model.config, **{"max_cache_len": 20} if cache is transformers.StaticCache else {})
    with_hooks(hooks, model)
    steps = [model(part, past_key_values=cache, output_attentions=weights) for part in ids.split((4, 1, 4, 1, 1), 1)]
    want = torch.stack([alone(model, hooks, each, row) for row, each in enumerate(ids)])
    assert_close(torch.cat([step.logits for step in steps], 1), want, **CLOSE)


@pytest.mark.parametrize("weights", [False, True])
@pytest.mark.parametrize("padding", ["left", "right", "both"])
@pytest.mark.parametrize("family", ["gpt_oss", "bert", "modernbert"])
def test_a_padded_pass(family, padding, weights, falls_back):
    models = {
        "gpt_oss": lambda: decoder("gpt_oss"),
        "bert": lambda: build("bert", transformers.AutoModel, **SIZES, initializer_range=0.15),
        "modernbert": modernbert,
    }
    with falls_back("output_attentions" if weights else None):
        assert_runs_as_alone(models[family](), batch(*BATCHES[padding]), output_attentions=weights)


@pytest.mark.parametrize("weights", [False, True])
@pytest.mark.parametrize("form", ["positions", "positions_and_cache", "offsets"])
def test_packed_sequences_keep_their_row(form, weights, falls_back):
    model, hooks, ids = decoder("gemma2"), hooks_for(2, 9), batch("x" * 14, "x" * 14)["input_ids"]
    lengths = [(9, 1, 4), (6, 8)]
    offsets = torch.tensor([0, 9, 10, 14, 20, 28])
    positions = torch.cat((POSITIONS, torch.tensor([[*range(6), *range(8)]])))
    options = {
        "positions": {"position_ids": positions, "use_cache": False},
        "positions_and_cache": {"position_ids": positions},
        "offsets": {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets},
    }[form]
    with falls_back("output_attentions" if weights else None):
        got = with_hooks(hooks, model)(ids, output_attentions=weights, **options).logits
    for row in range(2):
        want = torch.cat([alone(model, hooks, part, row) for part in ids[row].split(lengths[row])])
        assert_close(got[row], want, **CLOSE)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_padding_between_tokens_is_not_counted(cache, falls_back):
    with falls_back(None):
        assert_generates_as_alone(decoder("llama"), batch("xxxxxxxx", ".xx..xxx"), cache_implementation=cache)


def test_padding_between_tokens_that_a_cache_has_dropped_is_not_counted():
    assert_generates_as_alone(decoder("mistral", num_hidden_layers=1), batch("x" * 11, ".xx..xxxxxx"))


def test_chunks_that_a_cache_has_cut(falls_back):
    model = decoder("llama4_text", **CHUNKED | {"no_rope_layers": [1, 1]})  # other layers scale queries by their slot
    with falls_back(None):
        assert_generates_as_alone(model, batch(*BATCHES["left"]))


def test_packed_sequences_under_an_overlay(falls_back):
    model, hooks, ids = decoder("llama"), hooks_for(1, 9), batch("x" * 14)["input_ids"]
    config, embeddings = with_hooks(hooks, model).config, torch.empty(1, 14, 0)
    overlay = {"position_ids": POSITIONS, "and_mask_function": lambda b, h, q_idx, kv_idx: kv_idx >= 0}
    mask = transformers.masking_utils.create_causal_mask(config, embeddings, None, None, **overlay)
    with falls_back(None):
        got = model(ids, attention_mask=mask, position_ids=POSITIONS, use_cache=False).logits
    assert_close(got[0], torch.cat([alone(model, hooks, part, 0) for part in ids[0].split((9, 1, 4))]), **CLOSE)


def test_under_the_caller_s_own_mask_the_positions_are_position_ids(falls_back):
    model, hooks, ids = decoder("llama"), hooks_for(1, 9), batch("x" * 14)["input_ids"]
    mask = torch.block_diag(*(torch.ones(count, count).tril() for count in (9, 1, 4))).bool()[None, None]
    with falls_back(None):
        result = with_hooks(hooks, model)(ids, attention_mask=mask, position_ids=POSITIONS)
    with pytest.raises(NotImplementedError, match="4-D tensor, which does not say where the cached keys stand"):
        model(ids[:, :1], attention_mask=torch.zeros(1, 1, 1, 15), past_key_values=result.past_key_values)
    want = torch.cat([alone(model, hooks, part, 0) for part in ids[0].split((9, 1, 4))])
    assert_close(result.logits[0], want, **CLOSE)


def test_a_score_mod_does_not_lift_what_an_additive_mask_hides():
    model, ids = decoder("llama", num_hidden_layers=1), batch("x" * 7)["input_ids"]
    hooks = {"score_mod": lambda score, b, h, q_idx, kv_idx: score.tanh()}
    mask = torch.full((1, 1, 7, 7), torch.finfo(torch.float32).min).triu(1)
    got = with_hooks(hooks, model)(ids, attention_mask=mask).logits[0]
    assert_close(got, alone(model, hooks, ids[0], 0), **CLOSE)


def test_a_model_that_makes_no_mask():
    model, hooks = build("vit", transformers.AutoModel, **SIZES, image_size=4, patch_size=2), hooks_for(2, 5)
    images = torch.randn(2, 3, 4, 4)
    got = with_hooks(hooks, model)(images)[0]
    assert_close(got, torch.stack([alone(model, hooks, image, row) for row, image in enumerate(images)]), **CLOSE)


@pytest.mark.parametrize("weights", [False, True])
def test_a_query_that_sees_nothing_gives_zeros(weights):
    hooks, ids = {"mask_mod": lambda b, h, q_idx, kv_idx: kv_idx < q_idx - 2}, batch("x" * 7)["input_ids"]
    model = with_hooks(hooks, decoder("llama"))
    assert_close(model(ids, output_attentions=weights).logits[0], alone(model, hooks, ids[0], 0), **CLOSE)


@pytest.mark.parametrize("weights", [False, True])
def test_gradients_reach_a_tensor_that_a_hook_reads(weights):
    model, ids, bias = decoder("llama"), batch("x" * 7)["input_ids"], torch.randn(7, requires_grad=True)
    hooks = {"score_mod": lambda score, b, h, q_idx, kv_idx: score + bias[q_idx - kv_idx]}
    with torch.enable_grad():
        got = with_hooks(hooks, model)(ids, output_attentions=weights).logits[0]
        gradients = [torch.autograd.grad(each.square().mean(), bias) for each in (got, alone(model, hooks, ids[0], 0))]
    assert_close(*gradients, **CLOSE)


@pytest.mark.parametrize("weights", [False, True])
def test_a_faulty_hook_raises(weights):
    model, inputs = decoder("llama"), batch("x" * 7) | {"output_attentions": weights}
    with pytest.raises(IndexError, match="score_mod reads outside a tensor"):
        with_hooks(hooks_for(1, 6), model)(**inputs)
    with pytest.raises(TypeError, match="mask_mod"):
        with_hooks({"mask_mod": lambda b, h, q_idx, kv_idx: True if q_idx > kv_idx else h == 0}, model)(**inputs)


def test_cross_attention_raises():
    hooks, x = hooks_for(3, 11), torch.randn(1, 1, 5, 16)
    with pytest.raises(NotImplementedError, match=r"'mine' has hooks, .* cross-attention"):
        with_hooks(hooks, bart())(**batch(*BATCHES["right"]))
    with pytest.raises(NotImplementedError, match="2 queries for 5 keys"):
        transformers.AttentionInterface()["mine"](torch.nn.Module(), x[:, :, :2], x, x, None)


def test_a_model_that_would_never_call_the_hooks_raises():
    register("mine", **hooks_for(1, 1))
    config = transformers.DebertaV2Config(**SIZES)
    with pytest.raises(NotImplementedError, match="DebertaV2Model computes attention by itself"):
        transformers.AutoModel.from_config(config, attn_implementation="mine")


@pytest.mark.parametrize("name", ["", "eager", "sdpa", "jitattn", "my_flash", "my_sdpa", "me/mine", "paged|mine"])
def test_a_name_that_transformers_would_misread_is_refused(name):
    with pytest.raises(ValueError, match=re.escape(f"name is {name!r}")):
        register(name, **hooks_for(1, 1))
    assert transformers.AttentionInterface()["jitattn"] is attention.attend


def test_a_hook_must_be_a_function():
    with pytest.raises(TypeError, match="mask_mod has type Tensor"):
        register("mine", mask_mod=torch.ones(3, 3))


def test_a_recorded_run_covers_the_kernels_of_other_batches_and_caches(tmp_path):
    model = with_hooks(hooks_for(3, 20), decoder("gemma2").bfloat16())
    jitattn.configure(record=(record := tmp_path / "recorded.toml"))
    model(batch("xxxx")["input_ids"])
    recorded = record.read_text()
    for padding, cache in (("left", "dynamic"), ("short", "static")):
        generated(model, batch(*BATCHES[padding]), cache_implementation=cache)
    model(batch("x" * 14)["input_ids"], position_ids=POSITIONS)
    assert recorded.count("hooks = ") == 2
    assert record.read_text() == recorded
