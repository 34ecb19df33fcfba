import pytest

import jitattn
from tools import demo


def test_without_a_gpu_the_warmed_up_kernels_run_in_the_emulator(capsys):
    jitattn.configure()  # forgets the calls that other tests have prepared
    with demo.emulated():
        assert demo.check(demo.batches(scale=1)[-1], "cpu")
    assert "kernel  decode-bf16-d128" in capsys.readouterr().out


@pytest.mark.parametrize("batch", demo.batches(scale=1), ids=lambda batch: batch.name)
def test_the_check_tells_right_from_wrong(batch, monkeypatch):
    assert demo.check(batch, "cpu")
    for function in ("flash_attn_varlen_func", "flash_attn_with_kvcache"):
        monkeypatch.setattr(jitattn, function, lambda q, *_, **__: q)
    assert not demo.check(batch, "cpu")
