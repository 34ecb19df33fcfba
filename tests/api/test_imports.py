"""What a fresh process loads and touches."""

import os
import subprocess
import sys
import textwrap

import pytest

import jitattn


def run(script, home):
    environment = os.environ | {"HOME": str(home), "JITATTN_CACHE_DIR": str(home / "cache")}
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], env=environment, check=True)


def test_each_use_loads_only_what_it_needs(tmp_path):
    script = """
        import sys

        def loaded(*names):
            return [name for name in names if name in sys.modules]

        import jitattn
        assert [name for name in sys.modules if name.startswith("jitattn")] == ["jitattn"]
        assert not loaded("lazy_loader") and "flash_attn_func" in dir(jitattn)

        from jitattn.families.registry import recipes_for
        from jitattn.core.variant import Variant
        jitattn.configure(), jitattn.stats(), jitattn.Backend
        assert not loaded("jitattn.families.sm90", "jitattn.families.triton", "jitattn.families.torch")
        assert recipes_for(Variant("bfloat16", "bfloat16", 128, 128), "sm_90a")
        assert not loaded("torch", "triton", "tvm_ffi")

        import torch
        q = torch.ones(1, 2, 1, 64)
        assert jitattn.flash_attn_func(q, q, q).equal(q)
        assert "flash_attn_func" in vars(jitattn)
        assert not loaded("triton", "torch._dynamo", "huggingface_hub", "jitattn.aot")
        assert not torch.cuda.is_initialized()
    """
    run(script, tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_gate_answers_where_the_launcher_does_not_load(tmp_path):
    script = """
        import sys
        import jitattn

        sys.modules["tvm_ffi"] = None
        assert not jitattn.is_available()
        assert isinstance(jitattn.load_error(), ImportError)
        step = dict.fromkeys("query key_cache value_cache block_table seq_lens alibi_slopes sliding_window".split())
        step |= dict(max_query_len=1, max_seq_len=1, dcp_world_size=1, use_cascade=False)
        assert "tvm_ffi" in jitattn.paged_decode_refusal(**step)
    """
    run(script, tmp_path)


@pytest.mark.exhaustive
def test_the_first_use_may_be_inside_a_compiled_function(tmp_path):
    script = """
        import jitattn, torch

        q = torch.ones(1, 2, 1, 64)
        assert torch.compile(lambda q: jitattn.flash_attn_func(q, q, q), fullgraph=True, backend="eager")(q).equal(q)
    """
    run(script, tmp_path)


def test_every_public_name_resolves():
    assert all(callable(getattr(jitattn, name)) for name in jitattn.__all__)
    assert (jitattn.is_available(), jitattn.load_error()) == (True, None)
    with pytest.raises(AttributeError, match="flash_attn"):
        jitattn.flash_attn  # noqa: B018
