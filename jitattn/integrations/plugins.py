"""The entry points. A server runs them in each of its processes whichever backend it uses, so they only register
names and checks, import no kernel, and never raise.
"""
# mypy: disable-error-code="import-not-found"

import os
from importlib.metadata import version
from typing import Any

from jitattn.core.errors import InputError, JitAttnError
from jitattn.core.log import warn_once

# The backends build on classes that the servers change between releases, and a change can cost a mask in silence.
RELEASES = {"vllm": ("0.35", "0.36"), "sglang": ("0.5", "1.0")}

NOT_INVARIANT = "the last bits of jitattn's results depend on the batch and on where a prompt is cut"

_REPLACE_FA3 = "JITATTN_SGLANG_REPLACE_FA3"


def _supported(server: str) -> str:
    return f"{server} {' and '.join(f'{release}.x' for release in RELEASES[server])}"


def check_release(server: str) -> None:
    if ".".join((installed := version(server)).split(".")[:2]) not in RELEASES[server]:
        raise JitAttnError(
            f"jitattn's backend supports {_supported(server)}, but {installed} is installed. "
            "Install such a release, or choose another attention backend."
        )


def _report(server: str, error: Exception) -> None:
    warn_once(f"jitattn is not registered with {server} ({error!r}). It supports {_supported(server)}.")


def register_with_vllm() -> None:
    try:
        _vllm_member()
    except Exception as error:
        _report("vllm", error)


def _vllm_member() -> Any:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if "JITATTN" not in AttentionBackendEnum.__members__:
        register_backend("JITATTN", "jitattn.integrations.vllm.selection.Selector")
        # A spawned engine or worker unpickles its config before it loads plugins, so unpickling must register.
        AttentionBackendEnum["JITATTN"].__reduce_ex__ = lambda protocol: (_vllm_member, ())
        _refuse_deepseek_v4()
    return AttentionBackendEnum["JITATTN"]


def _refuse_deepseek_v4() -> None:
    """Its layers never ask the chosen backend, so the refusal joins vLLM's own check of the model's config."""
    from vllm.model_executor.models.config import DeepseekV4ForCausalLMConfig as Checks

    verify = Checks.verify_and_update_config

    def refuse(vllm_config: Any) -> None:
        if getattr(vllm_config.attention_config.backend, "name", None) == "JITATTN":
            raise JitAttnError(
                "jitattn does not serve DeepSeek V4 in vLLM, which calls FlashMLA for it whatever the backend. "
                "Leave out --attention-backend."
            )
        verify(vllm_config)

    Checks.verify_and_update_config = staticmethod(refuse)


def register_with_sglang() -> None:
    try:
        from sglang.srt.arg_groups import choices
        from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
        from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS, register_attention_backend
        from sglang.srt.server_args import add_attention_backend_choices

        if "jitattn" not in ATTENTION_BACKENDS:
            register_resolution_hook("handle_deterministic_inference")(_refuse_deterministic_inference)
            register_resolution_hook("handle_model_capability_adjustments")(_refuse_layers)
            register_attention_backend("jitattn")(_sglang_backend)
            add_attention_backend_choices(["jitattn"])
            choices.add_draft_attention_backend_choices(["jitattn"])
            choices.add_chunked_prefix_cache_attention_backend("jitattn")
        if os.environ.get(_REPLACE_FA3, "") not in ("", "0"):
            register_attention_backend("fa3")(_sglang_backend_as_fa3)
    except Exception as error:
        _report("sglang", error)


def is_ours_in_sglang(name: str | None) -> bool:
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS

    return ATTENTION_BACKENDS.get(name) in (_sglang_backend, _sglang_backend_as_fa3)


def _refuse_deterministic_inference(server_args: Any, resolve: Any) -> None:
    """Wraps a step of SGLang's reading of its flags, which is long before it loads weights."""
    from sglang.srt.arg_groups.model_override_base import attention_backends_of, resolved_view

    def check() -> None:
        flags = resolved_view(server_args)
        if flags.enable_deterministic_inference or flags.rl_on_policy_target is not None:
            for name in (*attention_backends_of(flags), flags.speculative_draft_attention_backend):
                if is_ours_in_sglang(name):
                    fix = f"Unset {_REPLACE_FA3}" if name == "fa3" else "Choose another attention backend"
                    raise JitAttnError(f"Deterministic inference is not served, as {NOT_INVARIANT}. {fix}.")

    check()
    resolve(server_args)
    check()  # the step chooses fa3 where no backend is named


def _refuse_layers(server_args: Any, resolve: Any) -> None:
    """Wraps the last step that may change the backend."""
    import torch
    from sglang.srt.arg_groups.model_override_base import attention_backends_of, model_config_of, resolved_view

    resolve(server_args)
    if not any(map(is_ours_in_sglang, attention_backends_of(flags := resolved_view(server_args)))):
        return
    check_release("sglang")
    from jitattn.aot.servers import SGLANG
    from jitattn.integrations.preload import kernel_refusal

    config = model_config_of(server_args)
    if config.attention_arch.name == "MLA":  # the sizes below are placeholders then
        is_quantized = flags.kv_cache_dtype not in ("auto", "bf16", "bfloat16")
        if reason := sglang_mla_refusal(config, is_quantized, flags.dcp_size):
            raise JitAttnError(f"jitattn does not serve {reason}. Choose another backend.")
        return
    for sizes in ((config.head_dim, config.v_head_dim), (config.swa_head_dim, config.swa_v_head_dim)):
        too_large = max(sizes) > SGLANG.max_head_dim and f"in SGLang they end at {SGLANG.max_head_dim}"
        if reason := too_large or kernel_refusal(torch.bfloat16, torch.bfloat16, *sizes):
            raise JitAttnError(f"jitattn does not serve this model's heads ({reason}). Choose another backend.")


def sglang_mla_refusal(config: Any, is_quantized: bool, context_ranks: int = 1) -> str | None:
    from sglang.srt.configs.model_config import is_deepseek_dsa

    from jitattn.aot.servers import SGLANG

    if is_deepseek_dsa(config.hf_config):
        return "sparse attention in SGLang"
    if (size := config.kv_lora_rank + config.qk_rope_head_dim) not in SGLANG.latent_dims:
        return f"MLA with keys of {size}"
    if is_quantized:
        return "MLA over a quantized cache, all of which SGLang would convert at each call"
    return "MLA under context parallelism in SGLang" if context_ranks > 1 else None


def _sglang_backend(runner: Any) -> Any:
    check_release("sglang")
    from jitattn.integrations.sglang import JitAttnBackend, serve_drafts

    serve_drafts()  # a draft's runner gets its own backend first
    return JitAttnBackend(runner)


def _sglang_backend_as_fa3(runner: Any) -> Any:
    if (value := os.environ[_REPLACE_FA3]) != "1":
        raise InputError(f"{_REPLACE_FA3} is {value!r}, but must be 1 or 0.")
    return _sglang_backend(runner)
