"""Layers of real sizes in bfloat16, on kernels that `jitattn warmup` built from the models' configs."""

import copy
import os
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers

import jitattn
from tests.integrations.models import TOKENS, batch, build, generated, under
from tests.integrations.variant import alone, hooks_for, with_hooks

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
STEPS = 3
SMALL = TOKENS | {"vocab_size": 97, "intermediate_size": 256, "num_hidden_layers": 2, "num_key_value_heads": 8}
MODELS = {  # Llama 3.1 8B, Gemma 2 9B and gpt-oss-20b
    "llama": {"hidden_size": 4096, "num_attention_heads": 32, "head_dim": 128},
    "gemma2": {"hidden_size": 3584, "num_attention_heads": 16, "head_dim": 256, "sliding_window": 4096},
    "gpt_oss": {"hidden_size": 2880, "num_attention_heads": 64, "head_dim": 64, "sliding_window": 128}
    | {"num_local_experts": 2, "num_experts_per_tok": 2, "experts_implementation": "eager"},
}


@pytest.fixture(scope="module")
def warmed_cache(tmp_path_factory):
    folder, commands = tmp_path_factory.mktemp("warmed"), []
    environment = os.environ | {"JITATTN_CACHE_DIR": str(folder / "cache")}
    for family, sizes in MODELS.items():
        transformers.AutoConfig.for_model(family, **SMALL, **sizes, dtype="bfloat16").save_pretrained(folder / family)
        command = [sys.executable, "-m", "jitattn", "warmup", "--config", folder / family]
        commands.append(subprocess.Popen(command, env=environment))
    assert [command.wait() for command in commands] == [0] * len(MODELS)
    return folder / "cache"


@pytest.fixture(autouse=True)
def only_warmed_kernels(warmed_cache):
    jitattn.configure(cache_dir=warmed_cache, compile="forbid")
    before = jitattn.stats()["fallbacks"]
    with torch.no_grad():
        yield
    assert jitattn.stats()["fallbacks"] == before


def real_model(family):
    with torch.device(DEVICE):
        return build(family, **SMALL, **MODELS[family]).bfloat16()


def padded(tokens):
    return batch("x" * tokens, "." * 77 + "x" * (tokens - 77), device=DEVICE)


def stepped(model, inputs, static):
    """The logits of a prefill's last tokens and of each step after it. All models are fed the same tokens."""
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    prompt, config = ids.shape[1] - STEPS, model.config
    cache = transformers.StaticCache(config, max_cache_len=prompt + 50) if static else None
    logits, start = [], 0
    for end in range(prompt, prompt + STEPS + 1):
        result = model(ids[:, start:end], attention_mask=mask[:, :end], past_key_values=cache, use_cache=True)
        cache, start = result.past_key_values, end
        logits.append(result.logits[:, -100:].float())
    return logits[0], torch.cat(logits[1:], 1)


def assert_as_exact_as_eager(got, eager, exact):
    for ours, theirs, want in zip(got, eager, exact, strict=True):
        assert (ours - want).abs().mean() <= 1.5 * (theirs - want).abs().mean()


@pytest.mark.parametrize("family", MODELS)
def test_prefill_and_decoding_are_as_exact_as_eager(family):
    model = real_model(family)
    inputs = padded(MODELS[family].get("sliding_window", 0) + 200)
    got = [stepped(model, inputs, static) for static in (False, True)]
    eager = stepped(under("eager", model), inputs, static=False)
    exact = stepped(model.float(), inputs, static=False)
    for each in got:
        assert_as_exact_as_eager(each, eager, exact)


@pytest.mark.parametrize("family", MODELS)
def test_generation_needs_no_other_kernel(family):
    model, inputs = real_model(family), padded(200)
    single = {name: tensor[:1] for name, tensor in inputs.items()}
    for each, cache in ((inputs, "dynamic"), (inputs, "static"), (single, "dynamic")):
        tokens, logits = generated(model, each, STEPS, cache_implementation=cache, disable_compile=True)
        assert tokens.shape[1] == 200 + STEPS
        assert logits.isfinite().all()


def test_packed_sequences_are_as_exact_as_eager():
    model = real_model("gpt_oss")
    positions = torch.tensor([[*range(200), *range(1), *range(99)]], device=DEVICE)
    ids = padded(300)["input_ids"][:1]

    def apart(model):
        return torch.cat([model(part).logits for part in ids.split((200, 1, 99), 1)], 1)

    got = model(ids, position_ids=positions).logits
    assert_as_exact_as_eager(got, apart(under("eager", model)), apart(model.float()))


def waits_of(run):
    run()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    ours = [each for each in caught if Path(each.filename).is_relative_to(Path(jitattn.__file__).parent)]
    return sum("synchroniz" in str(each.message) for each in ours)


@pytest.mark.parametrize("family", MODELS)
def test_a_forward_pass_waits_for_the_gpu_once(family):
    model, inputs = real_model(family), padded(200)
    for static in (False, True):
        assert waits_of(partial(stepped, model, inputs, static)) == 1 + STEPS
    ids, positions = inputs["input_ids"][:1], torch.tensor([[*range(150), *range(50)]], device=DEVICE)
    for use_cache in (False, True):
        assert waits_of(partial(model, ids, position_ids=positions, use_cache=use_cache)) == 1
    offsets = torch.tensor([0, 150, 200])  # on the host
    assert waits_of(partial(model, ids, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)) == 0


@pytest.mark.parametrize("family", MODELS)
def test_a_user_s_variant_is_as_exact_as_each_sequence_alone(family):
    jitattn.configure(compile="allow")
    model, tokens = real_model(family), MODELS[family].get("sliding_window", 0) + 200
    hooks, inputs = hooks_for(2, tokens, DEVICE), padded(tokens)
    with_hooks(hooks, model)
    got = [torch.cat(stepped(model, inputs, static), 1) for static in (False, True)]
    assert waits_of(partial(stepped, model, inputs, False)) == 1 + STEPS

    def apart(model):
        rows = inputs["input_ids"][0], inputs["input_ids"][1, 77:]
        return torch.stack([alone(model, hooks, ids, row)[-100 - STEPS :] for row, ids in enumerate(rows)]).float()

    plain, exact = apart(model), apart(model.float())
    for each in got:
        assert_as_exact_as_eager(*(logits.split((100, STEPS), 1) for logits in (each, plain, exact)))


def test_a_user_s_variant_on_packed_sequences():
    jitattn.configure(compile="allow")
    model, hooks, ids = real_model("gpt_oss"), hooks_for(2, 200, DEVICE), padded(377)["input_ids"][:, 77:]
    positions = torch.tensor([[*range(200), *range(1), *range(99)]], device=DEVICE)

    def apart(model):
        parts = [alone(model, hooks, part, row) for row in range(2) for part in ids[row].split((200, 1, 99))]
        return torch.cat(parts).unflatten(0, (2, 300))

    got = with_hooks(hooks, model)(ids, position_ids=positions).logits
    assert_as_exact_as_eager(got, apart(model), apart(model.float()))


@pytest.mark.parametrize("tokens", [1, 2])
def test_a_step_over_a_static_cache_replays_in_a_graph(tokens):
    model, ids = real_model("llama"), padded(200)["input_ids"][:1]
    cache = transformers.StaticCache(model.config, max_cache_len=256)
    model(ids[:, :190], past_key_values=cache)
    model(ids[:, 190 : 190 + tokens], past_key_values=cache)
    plain, token, graph = copy.deepcopy(cache), ids[:, :tokens].clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = model(token, past_key_values=cache).logits
    for each in ids[:, 192:196].split(tokens, 1):
        token.copy_(each)
        graph.replay()
        torch.testing.assert_close(logits, model(each, past_key_values=plain).logits)
