"""The entry points. A server runs them in each of its processes whichever backend it uses, so they only register
names and checks, import no kernel, and never raise.
"""
# mypy: disable-error-code="import-not-found"

from typing import Any

from jitattn.core.log import warn_once
from jitattn.integrations.releases import check_release, supported


def _report(server: str, error: Exception) -> None:
    warn_once(f"jitattn is not registered with {server} ({error!r}). It supports {supported(server)}.")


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
        _watch_models()
        _offer_towers()
    return AttentionBackendEnum["JITATTN"]


def _watch_models() -> None:
    """vLLM's loader takes seconds to import, so that waits for the first thing that a worker asks of its config."""
    from vllm.config import VllmConfig

    start = VllmConfig.enable_trace_function_call_for_thread

    def start_watching(config: Any) -> None:
        start(config)
        if getattr(config.attention_config.backend, "name", None) == "JITATTN":
            check_release("vllm")
            from jitattn.integrations.vllm import built_model

            built_model.watch()

    VllmConfig.enable_trace_function_call_for_thread = start_watching


def _offer_towers() -> None:
    """vLLM asks its platform for each tower's backend, and the platform knows a fixed list."""
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    choose = current_platform.get_vit_attn_backend

    def with_ours(head_size: int, dtype: Any, backend: Any = None) -> Any:
        if backend != AttentionBackendEnum["JITATTN"]:
            return choose(head_size, dtype, backend=backend)
        check_release("vllm")
        from jitattn.integrations.vllm import towers

        towers.serve()
        return AttentionBackendEnum.FLASH_ATTN

    current_platform.get_vit_attn_backend = with_ours


def register_with_sglang() -> None:
    try:
        from jitattn.integrations.sglang.registering import register

        register()
    except Exception as error:
        _report("sglang", error)
