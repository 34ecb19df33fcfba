"""Models with indexers, compressed keys or heads of 512: they match `eager`, and warm-up covers them."""

import types

import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers.masking_utils import create_sliding_window_causal_mask

import jitattn
from jitattn.aot import asking, build_list, model_config
from jitattn.integrations.transformers import attention, masks, sparse
from jitattn.runtime import kernel
from tests.aot.test_completeness import pretend_gpu  # noqa: F401
from tests.integrations.models import CLOSE, SIZES, TOKENS, batch, build, eager_twin, generated, t5
from tests.integrations.test_transformers_kernels import assert_as_exact_as_eager, on, prefill_and_steps
from tests.support.backends import EMULATED_CUDA

pytestmark = pytest.mark.usefixtures("no_gradients")

# The heads have the published sizes. With one layer, rounding in attention cannot change an indexer's choice.
COMMON = SIZES | TOKENS | {"num_hidden_layers": 1, "initializer_range": 0.1}
INDEXED = COMMON | {"index_topk": 5, "index_n_heads": 8, "q_lora_rank": 32, "moe_intermediate_size": 16}
MLA = INDEXED | {"num_key_value_heads": 4}
V4 = INDEXED | {"n_routed_experts": 2, "num_experts_per_tok": 2, "o_groups": 2, "o_lora_rank": 16, "sliding_window": 6}
HEAVY = "heavily_compressed_attention"
RATES = {"compressed_sparse_attention": 4, HEAVY: 16}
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


@pytest.fixture
def sparse_calls(monkeypatch):
    """The length of the lists of each call that the integration makes."""
    lengths = []

    def noted(q, kv, indices, **keywords):
        lengths.append(indices.shape[-1])
        return jitattn.sparse_attention(q, kv, indices, **keywords)

    monkeypatch.setattr(sparse, "sparse_attention", noted)
    return lengths


@pytest.mark.parametrize(
    ("kind", "keys"), [("sliding_attention", 6), ("compressed_sparse_attention", 6 + 5), (HEAVY, 6 + 48 // 16)]
)
def test_deepseek_v4_reads_only_the_keys_that_a_query_can_see(kind, keys, sparse_calls):
    MODELS[f"deepseek_v4-{kind}"]()(**batch("x" * 48))
    assert sparse_calls == [keys]


@pytest.mark.parametrize(
    "edit",
    [lambda mask: mask + torch.rand(20), lambda mask: mask[:, :, 9].fill_(0), lambda mask: mask.__setitem__(0, 0)],
    ids=["biased", "through a view", "assigned"],
)
@pytest.mark.sampled(every=3)
def test_an_edited_window_is_served_as_any_other_mask(edit, sparse_calls):
    model, ids = MODELS["deepseek_v4-sliding_attention"](), batch("x" * 20)["input_ids"]
    mask = create_sliding_window_causal_mask(model.config, torch.zeros(1, 20, 64), None, None)
    assert type(mask) is sparse.Window
    if (result := edit(mask)) is not None and result.shape == mask.shape:
        mask = result
    got, want = (each(ids, attention_mask=mask).logits for each in (model, eager_twin(model)))
    assert_close(got, want, **CLOSE)
    assert not sparse_calls


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.exhaustive), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_a_compiled_step_of_deepseek_v4_is_sparse_and_is_not_compiled_again(device):
    graphs = []
    model, inputs = MODELS["deepseek_v4-sliding_attention"]().to(device), batch(*ROWS, device=device)
    config = transformers.CompileConfig(True, backend=lambda graph, _: graphs.append(graph) or graph, mode=None)
    config._compile_all_devices = True
    torch.compiler.reset()
    got = generated(model, inputs, 6, cache_implementation="static", compile_config=config)
    assert_close(got, generated(eager_twin(model), inputs, 6), **CLOSE)
    assert 1 <= len(graphs) <= 2  # the cache's length becomes a symbol in the second
    assert all("attend_sparse" in graph.code for graph in graphs)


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
        assert asked
        assert any("sparse" in recipe.name for recipe in asked) == (config["model_type"] == "deepseek_v4")
        assert asked <= set(build_list.recipes(entries))


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", [EMULATED_CUDA], ids=["emulated"], indirect=True)
def test_deepseek_v4_matches_eager_on_the_sparse_kernel(backend):
    models, inputs = on("cpu", MODELS["deepseek_v4-compressed_sparse_attention"]()), batch("x" * 40, "..." + "x" * 37)
    assert_as_exact_as_eager(lambda model: prefill_and_steps(model, inputs), models)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in MODELS if name != "glm5"])
def test_after_warm_up_they_match_eager_and_compile_nothing(name, tmp_path, falls_back):
    models, inputs = on("cuda", MODELS[name]()), batch(*ROWS, device="cuda")
    models[0].config.save_pretrained(tmp_path)
    jitattn.warmup(tmp_path, dtype="bfloat16", page_size=0)
    jitattn.configure(compile="forbid")
    loaded = set(kernel._loaded)
    with falls_back(None):
        assert_as_exact_as_eager(lambda model: prefill_and_steps(model, inputs), models)
    assert set(kernel._loaded) == loaded
