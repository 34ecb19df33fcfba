"""Masks and biases that reach a kernel as tensors, against `eager`, in float32 on a CPU."""

import pytest
import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close
from transformers import masking_utils

from jitattn.hooks.ir.dense_terms import dense_terms
from jitattn.integrations.transformers import attention, masks
from tests.integrations.models import (
    BATCHES,
    CLOSE,
    DECODER,
    POSITIONS,
    WINDOW,
    batch,
    build,
    decoder,
    eager_twin,
    generated,
    t5,
    under,
    with_images,
)

pytestmark = pytest.mark.usefixtures("no_gradients")

CAUSAL, TWO_WAY = masking_utils.causal_mask_function, masking_utils.bidirectional_mask_function


@pytest.mark.parametrize("form", ["boolean", "infinite", "least", "graded"])
def test_the_caller_s_own_mask(form, falls_back):
    model, ids = decoder("gemma2"), batch(*BATCHES["unpadded"])["input_ids"]
    visible = (torch.rand(2, 1, 11, 11) < 0.5) | torch.eye(11, dtype=torch.bool)
    additive = torch.zeros(()).where(visible, -torch.inf)
    if form == "least":
        additive[1, 0, 4] = -torch.inf  # `eager` gives this row the mean of all values
        additive = additive.clamp(min=torch.finfo(torch.float32).min)
    elif form == "graded":
        additive = additive[:1] + torch.randn(1, 4, 11, 11)
    with falls_back(None):
        got = model(ids, attention_mask=visible if form == "boolean" else additive).logits
    assert_close(got, under("eager", model)(ids, attention_mask=additive).logits, **CLOSE)


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("tokens", [21, 11])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["gemma3", "paligemma"])
def test_two_way_attention_among_image_tokens(family, cache, tokens, falls_back):
    model, inputs = with_images(family, tokens)
    with falls_back(None):
        got = generated(model, inputs, 3, cache_implementation=cache)
    assert_close(got, generated(under("eager", model), inputs, 3, cache_implementation=cache), **CLOSE)


def test_image_tokens_in_layers_that_share_keys(falls_back):
    text = DECODER | {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
    text |= {"num_kv_shared_layers": 2, "global_head_dim": 32, "sliding_window": WINDOW}
    text |= {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
    model, inputs = build("gemma4", text_config=text), batch("x" * 21, ".." + "x" * 19)
    inputs["mm_token_type_ids"] = batch("...xxxxx........xxxx.", "..........xxxxxxxxx..")["attention_mask"]
    with falls_back(None):
        got = model(**inputs, logits_to_keep=7).logits
    assert_close(got, under("eager", model)(**inputs).logits[:, -7:], **CLOSE)
    del inputs["mm_token_type_ids"]
    assert not torch.allclose(got, model(**inputs).logits[:, -7:], **CLOSE)


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("rows", [BATCHES["right"], BATCHES["left"], ("xx..xxx", ".xxxxx.")], ids=str)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_t5_generates(cache, rows, falls_back):
    model, inputs = t5(), batch(*rows)
    with falls_back(None):
        got = generated(model, inputs, 3, cache_implementation=cache)
    assert_close(got, generated(eager_twin(model), inputs, 3, cache_implementation=cache), **CLOSE)


def test_training_with_a_bias_falls_back(falls_back):
    model, inputs = t5(), batch(*BATCHES["right"])

    def gradients(model):
        with torch.enable_grad():
            loss = model(**inputs, labels=inputs["input_ids"][:, :5].clone()).loss
            return torch.autograd.grad(loss, list(model.parameters()))

    with falls_back("gradients"):
        assert_close(gradients(model), gradients(eager_twin(model)), **CLOSE)


def blocks(keys, *spans):
    ids = torch.full((3, keys), -1)
    for number, (start, end) in enumerate(spans):
        ids[:, start:end] = number
    return lambda b, h, q_idx, kv_idx: (ids[b, q_idx] == ids[b, kv_idx]) & (ids[b, q_idx] >= 0)


FUNCTIONS = {
    "causal": CAUSAL,
    "two_way": TWO_WAY,
    "window": masking_utils.sliding_window_causal_mask_function(4),
    "two_way_window": masking_utils.sliding_window_bidirectional_mask_function(3),
    "images": masking_utils.or_masks(
        masking_utils.sliding_window_causal_mask_function(3), blocks(30, (2, 8), (15, 22))
    ),
    "strided": masking_utils.and_masks(CAUSAL, lambda b, h, q_idx, kv_idx: (q_idx - kv_idx) % (b + 2) == 0),
}
PADDINGS = {
    "none": None,
    "left": ("x" * 24, "." * 5 + "x" * 19, "." * 23 + "x"),
    "right": ("x" * 23 + ".", "x" * 15 + "." * 9, "x" * 7 + "." * 17),
    "both": ("x" * 24, "..." + "x" * 15 + "." * 6, "x" * 20 + "." * 4),
    "gaps": ("x" * 24, "..xx...x" * 3, "xxx." * 6),
}


@pytest.mark.sampled(every=7)
@pytest.mark.parametrize(("queries", "first_key", "keys"), [(24, 0, 24), (18, 0, 30), (2, 0, 30), (18, 3, 21)], ids=str)
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_bias_meets_its_own_pair(function, padding, queries, first_key, keys, falls_back):
    """24 tokens have come so far. A cache may have dropped the first, or have room for more."""
    q, (k, v), bias = torch.randn(3, 2, queries, 16), torch.randn(2, 3, 2, keys, 16), torch.randn(3, 2, queries, keys)
    real = PADDINGS[padding] and batch(*PADDINGS[padding])["attention_mask"].bool()
    given = {"batch_size": 3, "q_length": queries, "q_offset": 24 - queries, "kv_length": keys, "kv_offset": first_key}
    given |= {"attention_mask": real, "mask_function": FUNCTIONS[function]}
    with falls_back(None):
        got, _ = attention.attend(None, q, k, v, masks.make_mask(**given), position_bias=bias)
    visible = masking_utils.sdpa_mask(**given, allow_is_causal_skip=False)
    want = scaled_dot_product_attention(q, k, v, bias.where(visible, -torch.inf)).transpose(1, 2)
    tokens = ... if real is None else real[:, -queries:]
    assert got.isfinite().all()
    assert_close(got[tokens], want[tokens], **CLOSE)


@pytest.mark.parametrize("form", ["positions", "offsets", "offsets_and_tensor", "last_queries"])
def test_a_bias_over_packed_rows(form, falls_back):
    (q, k, v), bias = torch.randn(3, 2, 2, 14, 16), torch.randn(2, 2, 14, 14)
    positions, offsets = torch.cat((POSITIONS, torch.arange(14)[None] % 8)), torch.tensor([0, 9, 10, 14, 22, 28])
    ids, causal = (positions == 0).cumsum(1)[:, None], torch.ones(14, 14).tril().bool()
    bias_and_mask = bias.where(causal & (ids[..., None] == ids[:, :, None]), -torch.inf)
    want = scaled_dot_product_attention(q, k, v, bias_and_mask).transpose(1, 2)
    mask, keywords = masks.make_mask(batch_size=2, q_length=14, kv_length=14), {"position_ids": positions}
    if form != "positions":
        keywords = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    if form == "offsets_and_tensor":
        mask = torch.zeros(()).where(causal, -torch.inf)
    elif form == "last_queries":
        mask, q, bias, want = mask[:, :, -7:, :], q[:, :, -7:], bias[:, :, -7:], want[:, -7:]
    with falls_back(None):
        assert_close(attention.attend(None, q, k, v, mask, position_bias=bias, **keywords)[0], want, **CLOSE)


@pytest.mark.parametrize(
    ("function", "padding", "window"),
    [("causal", "gaps", (-1, 0)), ("window", "gaps", (3, 0)), ("strided", "left", (-1, 0)), ("images", "none", (6, 6))],
)
@pytest.mark.parametrize("bias", [None, "bfloat16", "float32"])
def test_a_kernel_keeps_its_limits_and_gets_a_graph_that_is_known_ahead(function, padding, window, bias, pretend):
    prepared, x = pretend(), torch.zeros(3, 2, 24, 64, dtype=torch.bfloat16)
    real = PADDINGS[padding] and batch(*PADDINGS[padding])["attention_mask"].bool()
    mask = masks.make_mask(
        batch_size=3, q_length=24, kv_length=24, attention_mask=real, mask_function=FUNCTIONS[function]
    )
    attention.attend(None, x, x, x, mask, position_bias=bias and torch.zeros(24, 24, dtype=getattr(torch, bias)))
    [(family, problem)] = prepared
    assert family.startswith("sm90/")
    assert (problem.window_left, problem.window_right) == window
    assert problem.variant.hooks == dense_terms(mask=True, bias=bias)


def test_t5_needs_one_graph(pretend):
    prepared = pretend()
    t5(d_kv=64).bfloat16()(**batch(*BATCHES["right"]), decoder_input_ids=torch.zeros(3, 4, dtype=torch.long))
    kinds = {(problem.variant.mask, problem.variant.hooks) for _, problem in prepared}
    assert kinds == {(mask, dense_terms(bias="bfloat16")) for mask in ("full", "causal")}


def test_a_mask_of_another_size_raises():
    x = torch.randn(1, 2, 5, 16)
    with pytest.raises(ValueError, match=r"attention_mask has shape \(1, 1, 5, 6\)"):
        attention.attend(None, x, x, x, torch.zeros(1, 1, 5, 6))
    with pytest.raises(ValueError, match=r"position_bias has shape \(3, 5, 5\)"):
        attention.attend(None, x, x, x, None, position_bias=torch.zeros(3, 5, 5))


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("case", ["gaps", "t5", "paligemma"])
def test_hooks_do_not_break_a_compiled_decode_step(case):
    if case == "paligemma":
        model, inputs = with_images(case)
    else:
        model, inputs = t5() if case == "t5" else decoder("llama", num_hidden_layers=1), batch("xxxxxx", ".x..xx")
    graphs = []
    config = transformers.CompileConfig(
        fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph, mode=None
    )
    config._compile_all_devices = True
    torch.compiler.reset()
    got = generated(model, inputs, 4, cache_implementation="static", compile_config=config)
    assert len(graphs) == 1
    assert "jitattn.attend" in graphs[0].code
    assert_close(got, generated(eager_twin(model), inputs, 4), **CLOSE)


@pytest.mark.exhaustive
def test_a_compiled_pass_with_images():
    model, inputs = with_images("gemma3", 21)
    torch.compiler.reset()
    got, real = torch.compile(model)(**inputs).logits, inputs["attention_mask"].bool()
    assert_close(got[real], under("eager", model)(**inputs).logits[real], **CLOSE)
