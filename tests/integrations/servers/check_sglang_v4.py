"""How SGLang's flags choose jitattn for DeepSeek V4. The model itself needs a GPU, and is a case of `tools.servers`."""
# ruff: noqa: E402

import json
import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers

from tests.integrations.servers.stand_ins import sgl_kernel

sys.modules["sgl_kernel"] = sgl_kernel
sys.modules["flash_mla"] = sys.modules["flash_mla.flash_mla_interface"] = mock.Mock()  # they load only with a GPU

from sglang.kernels.ops.attention import flash_mla_interface
from sglang.srt.arg_groups.model_override_base import attention_backends_of, resolved_view
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import override_platform
from sglang.srt.server_args import ServerArgs

from jitattn.core.errors import JitAttnError
from jitattn.integrations import deepseek_v4 as calls
from jitattn.integrations.sglang import deepseek_v4, registering
from tests.integrations.servers.serving import kernels_of, kernels_of_entries
from tools.servers.deepseek_v4 import publish_config
from tools.servers.sglang.settings import drafts

load_plugins()
OURS = {"attention_backend": "jitattn"}


@pytest.fixture
def resolve(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    transformers.DeepseekV4Config(architectures=["DeepseekV4ForCausalLM"], dtype="bfloat16").save_pretrained(tmp_path)
    publish_config(tmp_path)

    def resolved(**chosen):
        flags = ServerArgs(model_path=str(tmp_path), device="cpu", **chosen)
        flags.resolve_once()
        return resolved_view(flags)

    return resolved


@pytest.mark.parametrize("chosen", [OURS, {f"{role}_attention_backend": "jitattn" for role in ("prefill", "decode")}])
def test_the_flag_becomes_a_choice_of_kernels(chosen, resolve):
    flags = resolve(**chosen)
    assert (*attention_backends_of(flags), flags.dsv4_prefill_backend) == ("dsv4", "dsv4", "jitattn")


def test_without_the_flag_nothing_changes(resolve):
    assert resolve().dsv4_prefill_backend == "auto"


@pytest.mark.parametrize(
    ("chosen", "environment", "refusal"),
    [
        ({"decode_attention_backend": "dsv4"}, {}, "only one of prefill and decode"),
        ({"dsv4_attn_backend": "trtllm"}, {}, "--dsv4-attn-backend"),
        ({"dsv4_prefill_backend": "flashmla_sparse_q8"}, {}, "--dsv4-prefill-backend"),
        ({}, {"SGLANG_DSV4_Q8KV8_PREFILL": "1"}, "another choice of its kernels"),
        ({}, {"SGLANG_DSV4_KV_LAYOUT": "v41"}, "SGLANG_DSV4_KV_LAYOUT"),
        ({"kv_cache_dtype": "bfloat16"}, {}, "--kv-cache-dtype"),
        ({"dtype": "float16"}, {}, "torch.float16"),
        ({"enable_deterministic_inference": True}, {}, "batch mates"),
        ({"enable_hisparse": True}, {}, "HiSparse"),
        ({"tp_size": 2, "dcp_size": 2}, {}, "context parallelism"),
        (drafts("EAGLE", None, 3) | {"speculative_draft_attention_backend": "jitattn"}, {}, "a draft's sparse layers"),
    ],
    ids=str,
)
def test_what_is_refused_with_the_flags(chosen, environment, refusal, resolve):
    os.environ.update(environment)
    with pytest.raises(JitAttnError, match=refusal):
        resolve(**OURS | chosen)


def test_v4_1_is_refused(resolve, tmp_path):
    saved = tmp_path / "config.json"
    names = {"model_type": "deepseek_v41", "architectures": ["DeepseekV41ForCausalLM"]}
    saved.write_text(json.dumps(json.loads(saved.read_text()) | names))
    with pytest.raises(JitAttnError, match="deepseek_v41 in SGLang"):
        resolve(**OURS)


def test_sm_120_is_refused(resolve):
    with override_platform(is_sm120=True), pytest.raises(JitAttnError, match="on sm_120"):
        resolve(**OURS)


@pytest.mark.parametrize("choice", ["jitattn", "auto"])
@pytest.mark.parametrize("tp", [1, 8])
def test_a_backend_finds_the_calls_taken_over_and_their_kernels_loaded(choice, tp, resolve, monkeypatch, tmp_path):
    kernel, loaded = SimpleNamespace(dsv4_prefill_backend=choice), []
    monkeypatch.setattr(registering, "get_exec", lambda: SimpleNamespace(kernel=kernel))
    monkeypatch.setattr(deepseek_v4, "preload", lambda entries, _: loaded.extend(entries))
    names = "flash_mla_with_kvcache", "flash_mla_sparse_fwd"
    theirs = [getattr(flash_mla_interface, name) for name in names]
    runner = SimpleNamespace(model=RadixAttention(64 // tp, 512, 1.0, 1, layer_id=0), device="cpu")
    with mock.patch.dict(vars(flash_mla_interface)):
        found = registering._v4_backend(lambda _: [getattr(flash_mla_interface, name) for name in names], runner)
    assert found == ([calls.decode, calls.prefill] if choice == "jitattn" else theirs)

    called = calls.entries([(64, 512)]) if choice == "jitattn" else []  # SGLang pads a rank's heads
    assert bool(loaded) == (choice == "jitattn")
    assert kernels_of_entries(called) <= kernels_of_entries(loaded) <= kernels_of(tmp_path, server="sglang", tp=tp)
