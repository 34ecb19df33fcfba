import json
import types

import pytest
import torch

from jitattn.aot import asking, build_list
from jitattn.aot.layer import Layer
from jitattn.core.errors import InputError
from tests.aot.test_completeness import pretend_gpu  # noqa: F401
from tests.integrations.test_diffusers import diffusers, flux, wan

FLUX = {"_class_name": "FluxTransformer2DModel", "num_layers": 1, "num_single_layers": 1}
VAE = {"_class_name": "AutoencoderKL"}
UNET = {"_class_name": "UNet2DConditionModel", "layers_per_block": 1}
TYPO = FLUX | {"num_atention_heads": 2}
QUOTED = FLUX | {"attention_head_dim": "64"}
HUGE = {"_class_name": "UNet2DConditionModel", "transformer_layers_per_block": [10**9] * 4}
INDEX = {
    "_class_name": "FluxPipeline",
    "transformer": ["diffusers", "FluxTransformer2DModel"],
    "vae": ["diffusers", "AutoencoderKL"],
    "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"],
    "text_encoder": ["transformers", "T5EncoderModel"],
    "image_encoder": [None, None],
}


def ltx():
    """It adds its mask to the scores."""
    sizes = {"num_attention_heads": 2, "attention_head_dim": 64, "cross_attention_dim": 128, "caption_channels": 8}
    model = diffusers.LTXVideoTransformer3DModel(in_channels=4, out_channels=4, num_layers=1, **sizes)
    text = {"encoder_hidden_states": torch.randn(2, 20, 8), "encoder_attention_mask": torch.ones(2, 20)}
    video = {"hidden_states": torch.randn(2, 32, 4), "num_frames": 2, "height": 4, "width": 4}
    return model, video | text | {"timestep": torch.rand(2)}


def qwen_image():
    """Its mask is boolean."""
    sizes = {"num_attention_heads": 2, "attention_head_dim": 64, "axes_dims_rope": (16, 24, 24), "in_channels": 4}
    model = diffusers.QwenImageTransformer2DModel(num_layers=1, joint_attention_dim=8, **sizes)
    text = {"encoder_hidden_states": torch.randn(2, 20, 8), "encoder_hidden_states_mask": torch.rand(2, 20).round()}
    return model, text | {"hidden_states": torch.randn(2, 16, 4), "img_shapes": [(1, 4, 4)], "timestep": torch.rand(2)}


def question(config, is_main=True, library="diffusers", name=None):
    return {"library": library, "class": name or config["_class_name"], "config": config, "is_main": is_main}


@pytest.fixture(scope="module")
def models():
    return {make: make() for make in (flux, wan, ltx, qwen_image)}


@pytest.fixture(scope="module")
def answers(models):
    """diffusers is started once for all."""
    saved = [json.loads(model.to_json_string()) for model, _ in models.values()]
    questions = [
        *map(question, (*saved, FLUX, UNET, TYPO, QUOTED)),
        question(VAE, is_main=False),
        question(None, is_main=False, name=INDEX["scheduler"][1]),
        question(None, name=FLUX["_class_name"]),
        question(FLUX, library="own_code"),
    ]
    return list(zip(questions, asking.ask("diffusers", questions), strict=True))


@pytest.fixture
def read(answers, monkeypatch, tmp_path):
    def ask(_, questions):
        return [next(answer for asked, answer in answers if asked == each) for each in questions]

    def read(files, name="", **options):
        for path, document in files.items():
            (tmp_path / path).parent.mkdir(exist_ok=True)
            (tmp_path / path).write_text(json.dumps(document))
        return build_list.read([str(tmp_path / name)], {"arch": "sm_90a", **options})

    monkeypatch.setattr(asking, "ask", ask)
    return read


@pytest.mark.parametrize("make", [flux, wan, ltx, qwen_image])
@pytest.mark.exhaustive
@torch.no_grad()
def test_a_run_asks_for_no_other_kernel(read, models, pretend_gpu, tmp_path, make):  # noqa: F811
    import jitattn.integrations.diffusers

    def load(recipe, device):
        asked.add(recipe)
        return types.SimpleNamespace(pack=lambda *_: b"")

    (model, inputs), asked, fallbacks = models[make], set(), jitattn.stats()["fallbacks"]
    model.save_config(tmp_path)
    entries = read({}, dtype="float16")
    pretend_gpu("sm_90a", load)
    model.set_attention_backend("jitattn")
    model.half()(**{name: each.half() if torch.is_tensor(each) else each for name, each in inputs.items()})
    assert asked
    assert asked <= set(build_list.recipes(entries))
    assert jitattn.stats()["fallbacks"] == fallbacks
    assert any("hooks" in recipe.name for recipe in asked) == (len(entries) > 1) == (make in (ltx, qwen_image))


@pytest.mark.parametrize("name", ["", "model_index.json", "transformer", "transformer/config.json"])
def test_a_pipeline_or_its_model(read, warnings, name):
    files = {"model_index.json": INDEX, "transformer/config.json": FLUX, "vae/config.json": VAE}
    [entry] = read(files, name, kv_dtype="fp8", page_size=16, tp=2)
    assert (entry.layer, entry.kv_dtype, entry.page_size) == (Layer(12, 12, 128, 128, causal=False), "bfloat16", ())
    assert any("does not reach text_encoder." in each for each in warnings()) == ("transformer" not in name)


def test_a_unet_is_read_and_told_to_pass_the_backend_by(read, warnings):
    assert {entry.layer.head_dim for entry in read({"config.json": UNET})} == {40, 80, 160}
    assert any("calls torch's SDPA itself" in each for each in warnings())


@pytest.mark.parametrize(
    ("index", "config", "complaint"),
    [
        ({}, None, "transformer/config.json cannot be told: the file is missing"),
        ({}, TYPO, "Did you mean 'num_attention_heads'"),
        ({}, QUOTED, 'attention_head_dim is "64"'),
        ({}, FLUX | {"num_layers": 10**6}, "limit of 1000 layers"),
        ({"transformer": ["own_code", FLUX["_class_name"]]}, FLUX, "own code is not run"),
        ({"transformer": "FluxTransformer2DModel"}, FLUX, r"must be \[library, class\]"),
        ({"transformer": [None, None]}, FLUX, "no attention layer"),
        ({"../other": INDEX["vae"]}, FLUX, "must be the name of a folder"),
        ({f"vae_{number}": INDEX["vae"] for number in range(40)}, FLUX, "limit of 32 components"),
    ],
)
def test_a_mistake_is_named(read, index, config, complaint):
    files = {"model_index.json": INDEX | index, "vae/config.json": VAE}
    with pytest.raises(InputError, match=complaint):
        read(files | ({"transformer/config.json": config} if config else {}))


@pytest.mark.exhaustive
def test_a_model_of_endless_blocks_is_not_built():
    assert "limit of 50000 modules" in asking.ask("diffusers", [question(HUGE)])[0]["error"]


@pytest.mark.exhaustive
def test_a_pipeline_on_the_hub_with_code_of_its_own(host, hub):
    files = {"model_index.json": INDEX | {"vae": ["own", "Own"]}, "transformer/config.json": FLUX}
    hub.commit("org/flux", {name: json.dumps(each).encode() for name, each in files.items()} | {"vae/own.py": b""})
    done = host.cli("warmup --config org/flux --arch sm_90a --dry-run")
    assert "24/24 heads of 128, not causal" in done.out
    assert "own code is not run" in done.err
    assert all(name.endswith(".json") for name in hub.requests)
