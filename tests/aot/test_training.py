"""`--train`: what it builds, and that training then asks for nothing else."""

import itertools
import subprocess
import sys

import pytest
import torch

import jitattn
from jitattn.aot import build_list, locking, training, warmup_file
from jitattn.aot.layer import Entry, Layer
from jitattn.runtime import kernel
from jitattn.store.bundle import Bundle
from tests.aot.test_completeness import pretend_gpu  # noqa: F401
from tests.support.small_calls import ints

LAYER = "heads = 4\nkv_heads = 2\nhead_dim = 64\n"


def train(head_dim, rates):
    for tokens, rate, deterministic in itertools.product((3, 700), rates, (False, True)):
        q, k = (torch.empty(2, tokens, heads, head_dim, dtype=torch.bfloat16, requires_grad=True) for heads in (4, 2))
        options, offsets = {"causal": True, "dropout_p": rate, "deterministic": deterministic}, ints(0, 1, 2 * tokens)
        for out in (
            jitattn.flash_attn_func(q, k, k, **options),
            jitattn.flash_attn_varlen_func(*(x.flatten(0, 1) for x in (q, k, k)), offsets, offsets, **options),
            jitattn.flash_attn_with_kvcache(q, k, k, cache_leftpad=ints(0, 1), **options),
        ):
            torch.autograd.grad(out, (q, k), out.detach())


@pytest.mark.parametrize(("arch", "head_dim"), [("sm_90a", 256), ("sm_80", 64)])
def test_training_asks_for_no_kernel_outside_the_warm_up(arch, head_dim, pretend_gpu, loaded):  # noqa: F811
    pretend_gpu(arch, kernel.load)
    train(head_dim, (0.0, 0.1))
    entry = Entry(Layer(4, 2, head_dim, head_dim, train=True, dropout=0.1), (arch,), "bfloat16", "bfloat16", ())
    assert any("backward" in recipe.name for recipe in loaded)
    assert set(loaded) <= set(build_list.recipes([entry]))


def test_a_recording_covers_training(pretend_gpu, loaded, tmp_path):  # noqa: F811
    pretend_gpu("sm_90a", kernel.load)
    jitattn.configure(record=tmp_path / "run.toml")
    train(64, (0.1,))
    assert set(loaded) <= set(build_list.recipes(build_list.read([str(tmp_path / "run.toml")], {})))


def test_only_train_adds_backward_kernels_and_a_lockfiles_layers_keep_it(tmp_path):
    (path := tmp_path / "layer.toml").write_text(LAYER)
    plain, trained = (jitattn.warmup(path, arch="sm_80", dry_run=True, train=flag) for flag in (False, True))
    before, after = ({each["name"] for each in report["kernels"]} for report in (plain, trained))
    assert before == {name for name in after if "backward" not in name} != after
    (entry,) = build_list.read([str(path)], {"arch": "sm_80", "train": True})
    assert warmup_file.entries({"layer": [entry.table()]}, {}, "") == [entry]


@pytest.mark.parametrize(
    ("config", "rate"),
    [
        ({"attn_pdrop": 0.1, "resid_pdrop": 0.5}, 0.1),
        ({"attention_probs_dropout_prob": 0.2, "hidden_dropout_prob": 0.5}, 0.2),
        ({"text_config": {"attention_dropout": 0.3}, "attention_dropout": None}, 0.3),
        ({"attention_dropout": 0}, 0),
    ],
)
def test_a_models_attention_dropout(config, rate):
    assert training.dropout_of(config) == rate


def test_a_layer_with_no_backward_kernel_is_named(tmp_path, warnings):
    (path := tmp_path / "layer.toml").write_text(LAYER.replace("64", "512"))
    jitattn.warmup(path, arch="sm_90a", dry_run=True, train=True)
    assert ["backward pass" in each and "512" in each for each in warnings()] == [True]


@pytest.mark.exhaustive
def test_a_bundle_holds_the_backward_kernels(tmp_path):
    (path := tmp_path / "layer.toml").write_text(LAYER)
    bundle = tmp_path / "kernels.zip"
    options = ["--config", str(path), "--arch", "sm_100a", "--page-size", "0", "--train", "--output", str(bundle)]
    subprocess.run([sys.executable, "-m", "jitattn", "bundle", "create", *options], check=True)
    wanted = jitattn.warmup(path, arch="sm_100a", page_size=0, dry_run=True, train=True)["kernels"]
    assert {each.artifact.key for each in Bundle(bundle)} == {each["key"] for each in wanted}
    assert {recipe.name for recipe in locking.current_recipes(Bundle(bundle).lockfile)} == {k["name"] for k in wanted}
