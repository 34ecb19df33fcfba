"""`generate_batch` against `eager` on each request alone, in float32 on a CPU."""

import pytest
import torch
import transformers
from torch.testing import assert_close

from jitattn.integrations.transformers import paged
from tests.integrations.models import CLOSE, batched, decoder, log_probabilities, prompts_of, under
from tests.integrations.variant import hooks_for, with_hooks

pytestmark = pytest.mark.usefixtures("no_gradients")

PROMPTS = prompts_of(17, 1, 5, 11, shared=9)


def assert_batches_like_eager(model, **options):
    results = batched(model, PROMPTS, **options)
    assert model.config._attn_implementation == "jitattn"
    for result in results:
        want = log_probabilities(under("eager", model), result).max(-1)
        assert result.generated_tokens == want.indices.tolist()
        assert_close(torch.tensor(result.logprobs), want.values, **CLOSE)


@pytest.fixture
def calls(monkeypatch):
    """Of each call over pages: its cached keys, and its new ones."""
    seen, function = [], paged.flash_attn_with_kvcache

    def noted(*arguments, **options):
        seen.append((options["cache_seqlens"].tolist(), options["cu_seqlens_q"].diff().tolist()))
        return function(*arguments, **options)

    monkeypatch.setattr(paged, "flash_attn_with_kvcache", noted)
    return seen


def test_chunks_shared_prefixes_and_decode_steps_read_pages_in_place(calls, falls_back):
    with falls_back(None):
        assert_batches_like_eager(decoder("llama"))
    requests = [pair for cached, new in calls[::2] for pair in zip(cached, new, strict=True)]  # of the first layer
    assert any(cached and new > 1 for cached, new in requests)  # a later chunk
    assert any(set(new) == {1} for _, new in calls)
    first_batch, tokens = 12, sum(len(prompt) + 3 for prompt in PROMPTS)
    assert first_batch + sum(new for _, new in requests) <= tokens - 4  # a page was shared


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("family", ["gemma2", "mistral", "qwen3", "gpt_oss"])
def test_windows_caps_and_sinks(family, calls, falls_back):
    with falls_back(None):
        assert_batches_like_eager(decoder(family))
    assert bool(calls) == (family != "mistral")  # which has only sliding layers


def test_latents_that_the_model_expands(falls_back):
    sizes = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
    with falls_back(None):
        assert_batches_like_eager(decoder("deepseek_v3", **sizes, num_key_value_heads=4, first_k_dense_replace=2))


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_compiled_and_so_padded_batches(family):
    config = transformers.CompileConfig(backend="aot_eager", mode=None, dynamic=True)
    torch.compiler.reset()
    padding = {"q_padding_interval_size": 8, "kv_padding_interval_size": 32}
    assert_batches_like_eager(decoder(family), varlen_compile_config=config, decode_compile_config=config, **padding)


def test_other_implementations_batch_as_before(calls):
    model = under("sdpa", decoder("llama", num_hidden_layers=1))
    [result] = batched(model, PROMPTS[:1], tokens=2)
    assert result.generated_tokens == log_probabilities(model, result).argmax(-1).tolist()
    assert not calls


def test_hooks_are_refused_before_any_request():
    with pytest.raises(NotImplementedError, match=r"'mine' has hooks, .* continuous batching"):
        batched(with_hooks(hooks_for(1, 1), decoder("llama")), PROMPTS)


def test_keys_that_a_layer_changes_after_caching_them_are_not_ignored():
    x, offsets = torch.randn(1, 1, 1, 16), torch.tensor([0, 1], dtype=torch.int32)
    step = paged.Step(x, x, offsets, 1, None, paged.Pages(x, x, offsets[None, :1]))
    with pytest.raises(NotImplementedError, match="changes its keys or values"):
        paged.attend(torch.nn.Module(), x, 2 * x, x, {}, {paged.STEP: step, "cu_seq_lens_q": offsets})
