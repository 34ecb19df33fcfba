"""Under JITATTN_ARCH, a GPU runs another target's kernels, which never pass for that target's own."""

import types

import pytest
import torch

import jitattn
from jitattn.aot import build_list
from jitattn.compiler import compile_recipe, key_of
from jitattn.core import devices, targets
from jitattn.core.variant import Variant
from jitattn.dispatch import describe
from jitattn.families.registry import recipes_for
from tests.store.host import WARMUP_FILE
from tests.support.small_calls import dense

STAND_IN = "sm_86-on-sm_90a"
PLAIN = Variant("bfloat16", "bfloat16", 64, 64)


@pytest.fixture
def hopper(monkeypatch, loaded):
    """CPU tensors count as those of a Hopper. Gives the list of the recipes that calls then load."""
    device_of = describe.device_of
    properties = types.SimpleNamespace(major=9, minor=0, multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(devices, "device_archs", lambda: ("sm_90a",))
    monkeypatch.setattr(describe, "device_of", lambda _: device_of(torch.device("cuda", 0)))
    monkeypatch.delenv("JITATTN_ARCH", raising=False)
    jitattn.configure()
    return loaded


def test_calls_get_the_targets_kernels_built_for_the_gpu(hopper):
    for arch, family, build in (("RTX 3090", "sm80/prefill", STAND_IN), ("9.0", "sm90/prefill", "sm_90a")):
        jitattn.configure(arch=arch)
        assert jitattn.explain(dense()).family == family
        dense()()
        assert hopper[-1].arch == build
        assert hopper[-1].shared_bytes <= targets.SHARED_BYTES[targets.target_of(build)]


def test_warm_up_and_recordings_follow_the_setting_unless_a_target_is_named(hopper, tmp_path):
    jitattn.configure(arch="sm_86", record=(recording := tmp_path / "calls.toml"))
    dense()()
    (tmp_path / "w.toml").write_text(WARMUP_FILE.partition("\n")[2])
    for config, options, build in (("calls", {}, STAND_IN), ("w", {}, STAND_IN), ("w", {"arch": "sm_86"}, "sm_86")):
        kernels = jitattn.warmup(tmp_path / f"{config}.toml", dry_run=True, **options)["kernels"]
        assert {each["arch"] for each in kernels} == {build}
    assert hopper[0] in build_list.recipes(build_list.read([str(recording)], {}))


def test_its_builds_have_keys_and_pins_of_their_own():
    real, stand_in = (recipes_for(PLAIN, arch, all_backends=True) for arch in ("sm_86", STAND_IN))
    assert [each.constants for each in real] == [each.constants for each in stand_in]
    assert {each.arch for each in stand_in} == {STAND_IN}
    assert set(map(key_of, real)).isdisjoint(map(key_of, stand_in))


@pytest.mark.parametrize("build", [STAND_IN, "sm_120a-on-sm_90a"])
@pytest.mark.parametrize("name", ["states-bf16", "triton-states-bf16"])
@pytest.mark.sampled(every=4)
def test_the_binary_is_the_gpus(build, name):
    [recipe] = (each for each in recipes_for(PLAIN, build, all_backends=True) if each.name == name)
    assert "for 'sm_90" in compile_recipe(recipe).log.rpartition("Compiling entry function")[2]


@pytest.mark.parametrize(
    ("target", "gpu", "reason"),
    [
        ("sm_80", "sm_89", "more shared memory than this sm_89"),
        ("sm_89", "sm_80", "instructions for fp8"),
        ("sm_90a", "sm_100a", "run on no other GPU"),
        ("sm_86", "sm_75", "more shared memory"),
    ],
)
def test_a_gpu_that_cannot_stand_in_says_why(target, gpu, reason):
    jitattn.configure(arch=target)
    with pytest.raises(ValueError, match=f"JITATTN_ARCH is {target}.*{reason}"):
        devices.build_for(gpu)


def test_an_unknown_target_is_refused_by_name():
    with pytest.raises(ValueError, match=r"arch is 'ampere2', but must be a GPU architecture"):
        jitattn.configure(arch="ampere2")
