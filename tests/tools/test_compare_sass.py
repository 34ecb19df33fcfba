import subprocess

import pytest

from tools.compare_sass import builds, sass

DUMP = """
	code for sm_90a
		Function : prefill
	.headerflags	@"EF_CUDA_SM90"
        /*0000*/                   LDC R1, c[0x0][0x28] ;      /* 0x00000a00ff017b82 */
                                                               /* 0x000fe20000000800 */
        /*0010*/              @!P0 S2R R0, SR_TID.X ;          /* 0x0000000000007919 */
                                                               /* 0x000e620000002100 */
		..........
"""


def test_the_entry_name_and_the_layout_do_not_count():
    assert sass.normalise(DUMP.replace("prefill", "attention_forward").replace(";   ", ";")) == sass.normalise(DUMP)


def test_an_operand_counts_and_its_diff_has_no_encodings():
    changes = sass.diff(sass.normalise(DUMP), sass.normalise(DUMP.replace("R0,", "R2,")))
    assert changes[-2:] == ["-@!P0 S2R R0, SR_TID.X", "+@!P0 S2R R2, SR_TID.X"]


def test_scheduling_alone_counts():
    changes = sass.diff(sass.normalise(DUMP), sass.normalise(DUMP.replace("0x000e62", "0x000e22")))
    assert changes[-1].endswith("000e220000002100")


def test_a_dump_that_is_not_understood_is_an_error_and_not_a_match():
    with pytest.raises(ValueError, match="no instructions"):
        sass.normalise(DUMP.replace("/*", "("))


def test_kernels_pair_by_name_and_then_by_code():
    old = {"kept": "a", "edited": "b", "causal-cut": "c", "full-cut": "c", "gone": "d"}
    new = {"kept": "a", "edited": "B", "causal-split": "c", "full-split": "c", "added": "a"}
    sides = ({(name, "sm_90a"): code for name, code in side.items()} for side in (old, new))
    assert {(verdict, a and a[0], b and b[0]) for verdict, a, b in sass.match(*sides)} == {
        ("same", "kept", "kept"),
        ("differs", "edited", "edited"),
        ("renamed", "causal-cut", "causal-split"),
        ("renamed", "full-cut", "full-split"),
        ("old only", "gone", None),
        ("new only", None, "added"),
    }


def test_a_kernel_does_not_pair_with_another_arch():
    matches = sass.match({("decode", "sm_80"): "a"}, {("decode", "sm_86"): "a"})
    assert [each.verdict for each in matches] == ["old only", "new only"]


def test_the_export_is_imported_and_not_the_installed_package(tmp_path):
    layers = [{"page_size": []}]
    with pytest.raises(subprocess.CalledProcessError):
        builds.build(tmp_path, layers, bool)
    (tmp_path / "jitattn").mkdir()
    (tmp_path / "jitattn/__init__.py").write_text("from jitattn.cli import warmup")
    (tmp_path / "jitattn/cli.py").write_text("def warmup(config, dry_run): return {'kernels': []}")
    assert builds.build(tmp_path, layers, bool) == {}
