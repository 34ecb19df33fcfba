"""What shows only in a built model: layers that name a backend in their own code, or that mark their own spans."""
# mypy: disable-error-code="import-not-found"

import functools
from typing import Any

from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from jitattn.core.errors import JitAttnError
from jitattn.core.log import warn_once
from jitattn.integrations.vllm import deepseek_v4, rotation
from jitattn.integrations.vllm.common import layers_of, refuse_own_spans


@functools.cache
def watch() -> None:
    """Has each model looked at once it is built, which is before its weights load."""
    create = BaseModelLoader.create_model

    def create_and_take_over(loader: Any, vllm_config: Any, *arguments: Any, **keywords: Any) -> Any:
        model = create(loader, vllm_config, *arguments, **keywords)
        if getattr(vllm_config.attention_config.backend, "name", None) == "JITATTN":
            take_over(vllm_config)
            rotation.take_rotations(model, vllm_config)
        return model

    BaseModelLoader.create_model = create_and_take_over


def take_over(vllm_config: Any) -> None:
    """An indexer's or a compressor's cache counts as a layer too, so only plain layers are named in the warning."""
    layers = [each for each in layers_of(vllm_config).values() if isinstance(each, AttentionLayerBase)]
    layers = [each for each in layers if not isinstance(each, MambaBase)]
    refuse_own_spans(vllm_config)
    if compressed := [each for each in layers if deepseek_v4.is_its_layer(each)]:
        deepseek_v4.serve(compressed)
    others = [each for each in layers if not hasattr(getattr(each, "impl", None), "jitattn_entries")]
    model = vllm_config.model_config.architectures[0]
    if others and others == layers and not compressed:
        raise JitAttnError(
            f"jitattn does not serve {model} in vLLM, which runs its layers on {_backends_of(others)} whatever the "
            "flag. Leave out --attention-backend."
        )
    if plain := [each for each in others if isinstance(each, Attention | MLAAttention)]:
        warn_once(f"{len(plain)} of the layers of {model} run on {_backends_of(plain)}, and not on jitattn.")


def _backends_of(layers: list[Any]) -> str:
    return " and ".join(sorted({each.get_attn_backend().get_name() for each in layers}))
