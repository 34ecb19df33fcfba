"""Enters the backend into SGLang's lists. Every process of SGLang runs this, so it imports no kernel."""
# mypy: disable-error-code="import-not-found"

import os
from typing import Any

from sglang.srt.arg_groups import choices
from sglang.srt.arg_groups.model_override_base import attention_backends_of, model_config_of, resolved_view
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS, register_attention_backend
from sglang.srt.server_args import add_attention_backend_choices

from jitattn.core.errors import InputError
from jitattn.integrations.releases import check_release

_REPLACE_FA3 = "JITATTN_SGLANG_REPLACE_FA3"


def register() -> None:
    if "jitattn" not in ATTENTION_BACKENDS:
        register_resolution_hook("handle_model_capability_adjustments")(_check_flags)
        register_attention_backend("jitattn")(_backend)
        add_attention_backend_choices(["jitattn"])
        choices.add_draft_attention_backend_choices(["jitattn"])
        choices.add_chunked_prefix_cache_attention_backend("jitattn")
        choices.add_deterministic_attention_backend_choices(["jitattn"])
        choices.add_radix_supported_deterministic_attention_backend_choices(["jitattn"])
    if os.environ.get(_REPLACE_FA3, "") not in ("", "0"):
        register_attention_backend("fa3")(_backend_as_fa3)


def _our_names() -> tuple[str, ...]:
    return tuple(name for name, make in ATTENTION_BACKENDS.items() if make in (_backend, _backend_as_fa3))


def _check_flags(server_args: Any, resolve: Any) -> None:
    """Wraps the last step of SGLang's reading of its flags that may change the backend. No weight is loaded by then."""
    resolve(server_args)
    if set(_our_names()) & set(attention_backends_of(flags := resolved_view(server_args))):
        check_release("sglang")
        from jitattn.integrations.sglang import refusals

        refusals.refuse(refusals.of_flags(flags, model_config_of(server_args)))


def _backend(runner: Any) -> Any:
    check_release("sglang")
    from jitattn.integrations.sglang.backend import JitAttnBackend, serve_drafts

    serve_drafts(_our_names())  # a draft's runner gets its own backend first
    return JitAttnBackend(runner)


def _backend_as_fa3(runner: Any) -> Any:
    if (value := os.environ[_REPLACE_FA3]) != "1":
        raise InputError(f"{_REPLACE_FA3} is {value!r}, but must be 1 or 0.")
    return _backend(runner)
