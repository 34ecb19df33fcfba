import os

import pytest
import torch

import jitattn
from jitattn.aot import build_list
from jitattn.aot.layer import Layer
from tests.store.host import reported


def call(heads=4, **options):
    q, k = torch.zeros(1, 3, heads, 64, dtype=torch.float16), torch.zeros(1, 3, 2, 64, dtype=torch.float16)
    jitattn.flash_attn_func(q, k, k, **options)


def recorded(path):
    return build_list.read([str(path)], {"arch": "sm_90a"})


@pytest.mark.parametrize("name", ["run.toml", "run.json", "run.yaml"])
def test_a_run_becomes_a_warm_up_file(tmp_path, name):
    for _ in range(2):
        jitattn.configure(record=tmp_path / name)
        call(causal=True)
        call(8, window_size=(1, 0), softcap=30.0)
        cache, pages = torch.zeros(2, 16, 2, 64, dtype=torch.float16), torch.zeros(1, 1, dtype=torch.int32)
        jitattn.flash_attn_with_kvcache(cache[:1, :1], cache, cache, cache_seqlens=5, page_table=pages)
    assert [(entry.layer, entry.dtype, entry.page_size) for entry in recorded(tmp_path / name)] == [
        (Layer(4, 2, 64, 64), "float16", ()),
        (Layer(8, 2, 64, 64, window=(1, 0), softcap=30.0), "float16", ()),
        (Layer(2, 2, 64, 64, causal=False), "float16", (16,)),
    ]
    assert (tmp_path / name).read_text().count("kv_heads") == 3


def test_a_files_comments_and_layers_stay_and_its_defaults_do_not_leak(tmp_path):
    (path := tmp_path / "w.toml").write_text("# mine\ntp = 2\nsoftcap = 5\nheads = 8\nkv_heads = 8\nhead_dim = 128\n")
    jitattn.configure(record=path)
    call(causal=True)
    assert [entry.layer for entry in recorded(path)] == [Layer(4, 4, 128, 128, softcap=5), Layer(4, 2, 64, 64)]
    assert path.read_text().startswith("# mine\n")


@pytest.mark.parametrize(
    "layers", ["heads: 8\nkv_heads: 8\n", "layer:\n  heads: 8\n  kv_heads: 8\n", "layer:\n- heads: 8\n  kv_heads: 8\n"]
)
def test_a_yaml_file_stays_yaml_with_its_comments(tmp_path, layers):
    (path := tmp_path / "w.yaml").write_text(before := f"# mine\nhead_dim: 0120  # and this\n{layers}")
    jitattn.configure(record=path)
    call(causal=True)
    assert [entry.layer for entry in recorded(path)] == [Layer(8, 8, 120, 120), Layer(4, 2, 64, 64)]
    assert path.read_text().startswith(before.partition("layer:")[0] + "layer:")


def test_a_full_file_is_not_pushed_over_its_limit(tmp_path, caplog):
    text = f"heads = 8\nkv_heads = 8\nhead_dim = 64\nchunk = {list(range(2000))}\n"
    (path := tmp_path / "w.toml").write_text(text)
    jitattn.configure(record=path)
    call()
    assert path.read_text() == text
    assert "limit of 2000 layers" in caplog.text


def test_a_call_that_no_kernel_serves_does_not_spoil_the_file(tmp_path, caplog):
    jitattn.configure(record=tmp_path / "run.toml")
    jitattn.flash_attn_func(*[torch.zeros(1, 3, 2, 100)] * 3)
    call(causal=True)
    assert [entry.layer for entry in recorded(tmp_path / "run.toml")] == [Layer(4, 2, 64, 64)]
    assert "leaves out the layer (2/2 heads of 100" in caplog.text


def test_another_kind_of_file_is_never_written_to(tmp_path, caplog):
    (path := tmp_path / "config.json").write_text('{"model_type": "llama"}')
    os.environ["JITATTN_RECORD"] = str(path)
    jitattn.configure()
    call()
    assert path.read_text() == '{"model_type": "llama"}'
    assert "JITATTN_RECORD" in caplog.text


def test_many_ranks_record_into_one_file(host):
    code = """
        from jitattn.core.problem import Arguments, Device, Problem
        from jitattn.core.variant import Variant
        from jitattn.aot import recording
        barrier("ready", 8)
        for dim in (64, 128, int(os.environ["DIM"])):
            variant, device = Variant("bfloat16", "bfloat16", dim, dim), Device("cuda", 0, "sm_80")
            recording.note(Problem(variant=variant, device=device, layouts=Arguments(), heads=4, kv_heads=4))
        report()
    """
    for process in [host.script(code, JITATTN_RECORD="run.toml", DIM=8 * rank) for rank in range(1, 9)]:
        assert reported(process)["warnings"] == 0
    assert (host.folder / "run.toml").read_text().count("[[layer]]") == 9
    assert len(host.json("warmup --config run.toml")["kernels"]) == 9
