"""Enters the backend into SGLang's lists. Every process of SGLang runs this, so it imports no kernel."""
# mypy: disable-error-code="import-not-found"

import functools
import os
import sys
from typing import Any

from sglang.srt.arg_groups import choices
from sglang.srt.arg_groups.model_override_base import attention_backends_of, model_config_of, resolved_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS, register_attention_backend
from sglang.srt.runtime_context import attention_backends, get_context, get_exec, get_mm, get_model
from sglang.srt.server_args import ServerArgs, add_attention_backend_choices

from jitattn.core.errors import InputError
from jitattn.integrations.releases import check_release

_REPLACE_FA3 = "JITATTN_SGLANG_REPLACE_FA3"


def register() -> None:
    if "jitattn" not in ATTENTION_BACKENDS:
        register_resolution_hook("handle_model_specific_adjustments")(_adapt_to_model)
        register_resolution_hook("handle_model_capability_adjustments")(_check_flags)
        register_attention_backend("jitattn")(_backend)
        register_attention_backend("dsa")(functools.partial(_sparse_backend, ATTENTION_BACKENDS["dsa"]))
        register_attention_backend("dsv4")(functools.partial(_v4_backend, ATTENTION_BACKENDS["dsv4"]))
        add_attention_backend_choices(["jitattn"])
        ServerArgs.__annotations__["mm_attention_backend"].__metadata__[0].choices.append("jitattn")
        _watch_models()
        choices.add_draft_attention_backend_choices(["jitattn"])
        choices.add_chunked_prefix_cache_attention_backend("jitattn")
        choices.add_deterministic_attention_backend_choices(["jitattn"])
        choices.add_radix_supported_deterministic_attention_backend_choices(["jitattn"])
    if os.environ.get(_REPLACE_FA3, "") not in ("", "0"):
        register_attention_backend("fa3")(_backend_as_fa3)


def _watch_models() -> None:
    loader: Any = sys.modules.get("sglang.srt.model_loader.loader")  # a process that builds models has it by now
    if loader:
        loader._initialize_model = functools.partial(_build_model, loader._initialize_model)


def _build_model(build: Any, model_config: Any, *arguments: Any, **keywords: Any) -> Any:
    """The towers' table is in a module that loads kernels, so their entry is made only now."""
    is_published = get_context().is_config_namespace_published
    if is_published("mm") and get_mm().mm_attention_backend == "jitattn":
        from jitattn.integrations.sglang import towers

        towers.serve()
    model = build(model_config, *arguments, **keywords)
    if is_published("exec") and set(_our_names()) & set(attention_backends()) and not model_config.is_draft_model:
        from jitattn.integrations.sglang import refusals

        quantisation = getattr(model, "quant_config", None)
        refusals.refuse(refusals.of_checkpoint(quantisation, model_config.dtype, get_model().kv_cache_dtype))
        refusals.refuse(refusals.of_windows(model, get_exec().deterministic.enable_deterministic_inference))
    return model


def _our_names() -> tuple[str, ...]:
    return tuple(name for name, make in ATTENTION_BACKENDS.items() if make in (_backend, _backend_as_fa3))


def _is_chosen(server_args: Any) -> bool:
    return bool(set(_our_names()) & set(attention_backends_of(resolved_view(server_args))))


def _adapt_to_model(server_args: Any, resolve: Any) -> None:
    """Wraps the step in which SGLang checks the backend against the model, or replaces it."""
    if not _is_chosen(server_args):
        resolve(server_args)
        return
    check_release("sglang")
    from sglang.srt.configs.model_config import is_deepseek_dsa, is_deepseek_v4

    from jitattn.integrations.sglang import gemma, refusals

    config = model_config_of(server_args)
    refusals.refuse(refusals.of_architecture(config.hf_config.architectures[0]))
    if is_deepseek_dsa(config.hf_config):
        refusals.refuse(refusals.of_dsa_choice(resolved_view(server_args), config))
        _serve_under(server_args, "dsa", "dsa_prefill_backend", "dsa_decode_backend")
    elif is_deepseek_v4(config.hf_config):
        refusals.refuse(refusals.of_v4_choice(resolved_view(server_args), config))
        _serve_under(server_args, "dsv4", "dsv4_prefill_backend")
    with gemma.allowing(_our_names(), config):
        resolve(server_args)


def _serve_under(server_args: Any, name: str, *kernel_flags: str) -> None:
    """Much of SGLang asks for a sparse backend by its name, and has flags of their own for that backend's kernels."""
    names = dict.fromkeys(("attention_backend", "prefill_attention_backend", "decode_attention_backend"), name)
    declare_resolution(server_args, "jitattn", **names, **dict.fromkeys(kernel_flags, "jitattn"))


def _check_flags(server_args: Any, resolve: Any) -> None:
    """Wraps the last step of SGLang's reading of its flags that may change the backend. No weight is loaded by then."""
    resolve(server_args)
    _check_target(server_args)
    _check_draft(server_args)


def _check_target(server_args: Any) -> None:
    flags = resolved_view(server_args)
    has_layers = _is_chosen(server_args) or "jitattn" in (flags.dsa_prefill_backend, flags.dsv4_prefill_backend)
    if not has_layers and flags.mm_attention_backend != "jitattn":
        return
    check_release("sglang")
    from jitattn.integrations.sglang import gemma, refusals

    config = model_config_of(server_args)
    if flags.mm_attention_backend == "jitattn":
        refusals.refuse(refusals.of_tower(config))
    if has_layers:
        refusals.refuse(refusals.of_flags(flags, config))
    if gemma.two_way_layers(config) and attention_backends_of(flags)[0] in _our_names():
        gemma.keep_images_whole(server_args)


def _check_draft(server_args: Any) -> None:
    flags = resolved_view(server_args)
    own = flags.speculative_draft_attention_backend
    if flags.speculative_algorithm in (None, "NGRAM") or not (own in _our_names() if own else _is_chosen(server_args)):
        return
    check_release("sglang")
    from sglang.srt.configs.model_config import ModelConfig

    from jitattn.integrations.sglang import refusals

    if path := flags.speculative_draft_model_path:
        revision = flags.speculative_draft_model_revision
        config = ModelConfig.from_server_args(server_args, path, revision, is_draft_model=True)
    else:  # its layers are in the target's checkpoint
        config = model_config_of(server_args)
    refusals.refuse(refusals.of_draft(flags, config))


def _backend(runner: Any) -> Any:
    check_release("sglang")
    from jitattn.integrations.sglang import gemma
    from jitattn.integrations.sglang.backend import JitAttnBackend, serve_drafts
    from jitattn.integrations.sglang.images import ImageBackend

    serve_drafts(_our_names())  # a draft's runner gets its own backend first
    if gemma.two_way_layers(runner.model_config) and runner.prefill_attention_backend_str in _our_names():
        return ImageBackend(runner)
    return JitAttnBackend(runner)


def _sparse_backend(make: Any, runner: Any) -> Any:
    if get_exec().kernel.dsa_prefill_backend == "jitattn":
        from jitattn.integrations.sglang import sparse

        sparse.serve()
    return make(runner)


def _v4_backend(make: Any, runner: Any) -> Any:
    if get_exec().kernel.dsv4_prefill_backend == "jitattn":
        from jitattn.integrations.sglang import deepseek_v4

        deepseek_v4.serve(runner)
    return make(runner)


def _backend_as_fa3(runner: Any) -> Any:
    if (value := os.environ[_REPLACE_FA3]) != "1":
        raise InputError(f"{_REPLACE_FA3} is {value!r}, but must be 1 or 0.")
    return _backend(runner)
