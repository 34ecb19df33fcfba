"""Masks, biases and continuous batching on compiled kernels, in bfloat16: on a GPU, and through the emulator."""

import copy

import pytest
import torch

import jitattn
from tests.integrations.models import (
    batch,
    batched,
    decoder,
    eager_twin,
    log_probabilities,
    prompts_of,
    t5,
    with_images,
)
from tests.support.backends import CUDA, EMULATED_CUDA

pytestmark = pytest.mark.usefixtures("no_gradients")

on_kernels = pytest.mark.parametrize(
    "backend",
    [
        pytest.param(CUDA, id="cuda", marks=pytest.mark.gpu),
        pytest.param(EMULATED_CUDA, id="emulated", marks=pytest.mark.exhaustive),
    ],
    indirect=True,
)

TOKENS = 150  # more than a tile


@pytest.fixture(autouse=True)
def no_fallback():
    before = jitattn.stats()["fallbacks"]
    yield
    assert jitattn.stats()["fallbacks"] == before


def on(device, model):
    """The model, and `eager` with the same weights in bfloat16 and in float32."""
    model = model.to(device, torch.bfloat16)
    twin = eager_twin(model)
    return model, twin, copy.deepcopy(twin).float()


def assert_as_exact_as_eager(run, models):
    """`run` gives a list of results, each of which is judged by itself."""
    for ours, theirs, want in zip(*map(run, models), strict=True):
        assert (ours.float() - want).abs().mean() <= 1.5 * (theirs.float() - want).abs().mean()


def prefill_and_steps(model, inputs, steps=4):
    """The logits of the prompts' real tokens, and those of the last tokens, which are fed one at a time."""
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    prompt = {name: x if name == "pixel_values" else x[:, :-steps] for name, x in inputs.items()}
    result, later = model(**prompt, use_cache=True), []
    for end in range(ids.shape[1] - steps + 1, ids.shape[1] + 1):
        step = model(ids[:, end - 1 : end], attention_mask=mask[:, :end], past_key_values=result.past_key_values)
        later.append(step.logits)
    return result.logits[mask[:, :-steps].bool()], torch.cat(later, 1)


@on_kernels
def test_padding_between_tokens(backend):
    inputs = batch("x" * TOKENS, "..xx...xxx" * (TOKENS // 10 - 1) + "x" * 10, device=backend.device)
    models = on(backend.device, decoder("llama", head_dim=64))
    assert_as_exact_as_eager(lambda model: prefill_and_steps(model, inputs), models)


@on_kernels
def test_image_tokens(backend):
    model, inputs = with_images("gemma3", TOKENS, head_dim=64, query_pre_attn_scalar=64)
    inputs = {name: x.to(backend.device) for name, x in inputs.items()}
    images = inputs["token_type_ids"].bool()

    def run(model):
        logits = model(**inputs).logits
        return logits[inputs["attention_mask"].bool()], logits[images]

    assert_as_exact_as_eager(run, on(backend.device, model))


@on_kernels
def test_t5(backend):
    inputs = batch("x" * TOKENS, "." * 30 + "x" * (TOKENS - 50) + "." * 20, device=backend.device)
    targets = inputs["input_ids"][:, 40:44]

    def run(model):
        encoded, cache, logits = model.encoder(**inputs), None, []
        for ids in targets.split(1, 1):
            given = {"encoder_outputs": encoded, "attention_mask": inputs["attention_mask"], "past_key_values": cache}
            result = model(**given, decoder_input_ids=ids, use_cache=True)
            cache = result.past_key_values
            logits.append(result.logits)
        return encoded[0][inputs["attention_mask"].bool()], torch.cat(logits, 1)

    assert_as_exact_as_eager(run, on(backend.device, t5(d_kv=64)))


@on_kernels
def test_an_additive_mask_with_a_row_that_sees_nothing(backend):
    model, ids = decoder("llama", head_dim=64), batch("x" * TOKENS, device=backend.device)["input_ids"]
    hidden = torch.rand(1, 1, TOKENS, TOKENS) < 0.5
    hidden[:, :, ::10] = True
    mask = (hidden * torch.finfo(torch.bfloat16).min).to(backend.device)

    def run(model):
        logits = model(ids, attention_mask=mask.to(model.dtype)).logits
        return logits, logits[:, ::10]

    assert_as_exact_as_eager(run, on(backend.device, model))


def assert_batches_as_exactly_as_eager(family, device, **options):
    """Rounding may change a token, so each one is judged after those that came before it."""
    fields = {"head_dim": 64} | ({"query_pre_attn_scalar": 64, "sliding_window": 20} if family == "gemma2" else {})
    model, *references = on(device, decoder(family, **fields))
    results = batched(model, prompts_of(70, 1, 9, 50, shared=40), 8, 16, max_batch_tokens=32, **options)
    assert model.config._attn_implementation == "jitattn"
    eager, exact = (torch.cat([log_probabilities(each, result) for result in results]) for each in references)
    tokens = torch.tensor([token for result in results for token in result.generated_tokens], device=device)
    ours = torch.tensor([each for result in results for each in result.logprobs], device=device)
    want, noise = exact.gather(1, tokens[:, None])[:, 0], (eager - exact).abs()
    assert (ours - want).abs().mean() <= 1.5 * noise.mean()
    assert (exact.amax(1) - want).max() <= 2 * noise.max()


@on_kernels
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_continuous_batching(family, backend):
    assert_batches_as_exactly_as_eager(family, backend.device)


@on_kernels
def test_continuous_batching_in_cuda_graphs(backend, monkeypatch):
    if backend.emulates:  # it has no graphs, but can run the padded batches that they take
        runner = pytest.importorskip("transformers.generation.continuous_batching.model_runner").ModelRunner
        monkeypatch.setattr(runner, "pad_inputs", property(lambda _: True, lambda *_: None), raising=False)
    assert_batches_as_exactly_as_eager("llama", backend.device, use_cuda_graph=True)
