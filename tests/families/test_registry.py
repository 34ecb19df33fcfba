"""A family gets only the options that it names, and the table's rows reach everything that lists options."""

import dataclasses

import pytest

import jitattn
from jitattn.aot import file_values
from jitattn.aot.layer import Layer
from jitattn.core.options import IN_FILES, OPTIONS, SPECIALISING, Op
from jitattn.core.problem import Arguments
from jitattn.core.variant import Variant
from jitattn.families import registry
from jitattn.families.family import ROPE
from tests.support.families import change, family
from tests.support.small_calls import dense, randn

FAMILIES = [each for backend in registry.Backend for each in registry.families_of(backend)]


@pytest.mark.parametrize("each", FAMILIES, ids=lambda each: each.name)
def test_every_option_that_a_family_does_not_name_is_refused_by_name(each):
    for name, option in OPTIONS.items():
        refused = each.serves.unserved(each.op, vars(Arguments(**{name: object()})))
        assert bool(refused) == (each.op in option.ops and name not in each.serves.options)
        assert not refused or refused.startswith(option.shown_as or name)


@pytest.mark.parametrize("op", Op)
def test_torch_serves_every_option(op):
    own = [each for each in registry.families_of(registry.Backend.TORCH) if each.op is op]
    assert [name for name in OPTIONS if all(each.serves.unserved(op, [name]) for each in own)] == []


def test_warm_up_may_leave_out_triton_where_cuda_takes_the_variant():
    """Triton's further options must show in a variant, or come only with one that does."""
    in_variants = {*Variant("bfloat16", "bfloat16", 64, 64).switches, *ROPE}
    for ours in ("sm90/prefill", "sm90/decode", "sm90/mixed", "sm80/prefill", "sm80/decode", "sm80/mixed"):
        assert family("triton/attention").serves.options - family(ours).serves.options <= in_variants
    assert family("triton/append").serves == family("cuda/append").serves


def test_a_call_passes_over_each_family_that_does_not_name_its_option(pretend, monkeypatch):
    pretend()
    call = dense(sinks=randn(4))
    for name in ("sm90/prefill", "triton/attention", "torch/attention"):
        assert jitattn.explain(call).family == name
        serves = family(name).serves
        change(monkeypatch, name, serves=dataclasses.replace(serves, options=serves.options - {"sinks"}))
    with pytest.raises(jitattn.JitAttnError, match=r"No backend serves .*torch/attention does not take sinks"):
        call()


@pytest.mark.parametrize("option", SPECIALISING, ids=lambda option: option.name)
def test_an_option_that_changes_the_code_has_its_own_kernels_and_names(option):
    plain = Variant("bfloat16", "bfloat16", 64, 256)
    changed = dataclasses.replace(plain, **{option.name: not option.default})
    assert changed.options == {option.name}
    assert option.file_key  # or no warm-up could build them
    ours, theirs = ([*family("triton/attention").recipes(each, "sm_80")][:2] for each in (changed, plain))
    assert all(f"-{option.tag}" in each.name for each in ours)
    assert all(one.constants != other.constants for one, other in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("option", IN_FILES, ids=lambda option: option.name)
def test_a_files_key_reads_back_as_it_is_written(option):
    default = getattr(Layer(4, 2, 64, 64), option.file_key)
    value = not default if isinstance(default, bool) else default + 1
    table = Layer(4, 2, 64, 64, **{option.file_key: value}).table()
    assert file_values.parse(table, "")[option.file_key] == (value,)
