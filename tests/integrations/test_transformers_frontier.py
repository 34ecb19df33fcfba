"""Models with indexers, compressed keys or heads of 512: they match `eager`, and warm-up covers them."""

import types

import pytest
import torch
from torch.testing import assert_close

import jitattn
from jitattn.aot import asking, build_list, model_config
from jitattn.integrations.transformers import attention, masks
from jitattn.runtime import kernel
from tests.aot.test_completeness import pretend_gpu  # noqa: F401
from tests.integrations.models import CLOSE, SIZES, TOKENS, batch, build, eager_twin, generated, t5
from tests.integrations.test_transformers_kernels import assert_as_exact_as_eager, on, prefill_and_steps

pytestmark = pytest.mark.usefixtures("no_gradients")

# The heads have the published sizes. With one layer, rounding in attention cannot change an indexer's choice.
COMMON = SIZES | TOKENS | {"num_hidden_layers": 1, "initializer_range": 0.1}
INDEXED = COMMON | {"index_topk": 5, "index_n_heads": 8, "q_lora_rank": 32, "moe_intermediate_size": 16}
MLA = INDEXED | {"num_key_value_heads": 4}
V4 = INDEXED | {"n_routed_experts": 2, "num_experts_per_tok": 2, "o_groups": 2, "o_lora_rank": 16, "sliding_window": 6}
RATES = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16}
GEMMA = {"num_key_value_heads": 1, "vocab_size_per_layer_input": 97, "hidden_size_per_layer_input": 8}
GEMMA |= {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6, "num_hidden_layers": 2}
MODELS = {
    "deepseek_v32": lambda: build("deepseek_v32", **MLA),
    "glm5": lambda: build("glm_moe_dsa", **MLA),
    **{
        f"deepseek_v4-{kind}": lambda kind=kind: build("deepseek_v4", **V4, layer_types=[kind], compress_rates=RATES)
        for kind in ("sliding_attention", *RATES)
    },
    "gemma4": lambda: build("gemma4_text", **COMMON | GEMMA),
}
ROWS = "x" * 90, "..." + "x" * 87  # too long for the decode kernel


@pytest.mark.parametrize("name", MODELS)
def test_they_generate_like_eager(name, falls_back):
    model, inputs = MODELS[name](), batch(*ROWS)
    with falls_back(None):
        got = generated(model, inputs, 4)
    assert_close(got, generated(eager_twin(model), inputs, 4), **CLOSE)


def test_stated_packing_drops_no_compressed_key():
    model, ids = MODELS["deepseek_v4-compressed_sparse_attention"](), batch("x" * 30)["input_ids"]
    offsets = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 17, 30], dtype=torch.int32))
    inputs = {"input_ids": ids, "position_ids": torch.tensor([[*range(17), *range(13)]]), "use_cache": False}
    assert_close(model(**inputs, **offsets).logits, eager_twin(model)(**inputs, **offsets).logits, **CLOSE)


@pytest.mark.parametrize("form", ["none", "ours", "boolean", "additive"])
def test_indices_hide_keys_that_the_mask_shows(form):
    q, k, v = torch.randn(3, 1, 2, 3, 16)
    indices, causal = torch.tensor([[[0, 2, -1], [1, 3, -1], [2, 0, 0]]]), torch.ones(1, 1, 3, 3).tril().bool()
    mask = {
        "none": None,
        "ours": masks.make_mask(batch_size=1, q_length=3, kv_length=3),
        "boolean": causal,
        "additive": torch.zeros(()).where(causal, -torch.inf),
    }[form]
    visible = torch.tensor([[1, 0, form == "none"], [0, 1, 0], [1, 0, 1]]).bool()
    want = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible).transpose(1, 2)
    assert_close(attention.attend(torch.nn.Identity(), q, k, v, mask, indices=indices)[0], want)


@pytest.mark.exhaustive
def test_warm_up_has_every_kernel_that_they_ask_for(pretend_gpu):  # noqa: F811
    models = [make().bfloat16() for make in (*MODELS.values(), lambda: t5(d_kv=64))]
    configs = [model.config.to_dict() | {"dtype": "bfloat16"} for model in models]
    asked = set()
    for model, config, answer in zip(models, configs, asking.ask("transformers", configs), strict=True):
        asked.clear()
        pretend_gpu("sm_90a", lambda recipe, _: asked.add(recipe) or types.SimpleNamespace(pack=lambda *_: b""))
        model.generate(**batch(*ROWS), max_new_tokens=2)
        entries, unserved = model_config.needs_of(answer["layers"], config, {"arch": ("sm_90a",)}, "config.json")
        assert not unserved
        assert len(asked) >= 2
        assert asked <= set(build_list.recipes(entries))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v4-compressed_sparse_attention", "gemma4"])
def test_after_warm_up_they_match_eager_and_compile_nothing(name, tmp_path, falls_back):
    models, inputs = on("cuda", MODELS[name]()), batch(*ROWS, device="cuda")
    models[0].config.save_pretrained(tmp_path)
    jitattn.warmup(tmp_path, dtype="bfloat16", page_size=0)
    jitattn.configure(compile="forbid")
    loaded = set(kernel._loaded)
    with falls_back(None):
        assert_as_exact_as_eager(lambda model: prefill_and_steps(model, inputs), models)
    assert set(kernel._loaded) == loaded
