"""What Gemma 3 and 4 need of SGLang's flags."""
# mypy: disable-error-code="import-not-found"

import contextlib
from collections.abc import Iterator
from typing import Any, Literal

from sglang.srt.arg_groups import model_hook
from sglang.srt.arg_groups.overrides import declare_resolution, resolved_view
from sglang.srt.model_executor.cuda_graph_config import Backend, Phase, with_phase

from jitattn.core.log import warn_once

WITH_IMAGES = ("gemma3", "gemma4")


def two_way_layers(config: Any) -> Literal["all", "windowed"] | None:
    """Where an image's tokens see each other, as in transformers. The smallest models of Gemma 4 stay causal."""
    if not config.is_multimodal or config.hf_config.model_type not in WITH_IMAGES:
        return None
    if config.hf_config.model_type == "gemma3":
        return "all"
    return "windowed" if config.hf_text_config.use_bidirectional_attention == "vision" else None


@contextlib.contextmanager
def allowing(names: tuple[str, ...], config: Any) -> Iterator[None]:
    """SGLang asserts that Gemma 4's backend is on a list, which 0.5 keeps in a local. `triton` is on it."""
    chosen = model_hook.attention_backends_of
    if config.hf_config.architectures[0].startswith("Gemma4"):
        model_hook.attention_backends_of = lambda flags: ["triton" if each in names else each for each in chosen(flags)]
    try:
        yield
    finally:
        model_hook.attention_backends_of = chosen


def keep_images_whole(server_args: Any) -> None:
    """A chunk may end inside an image, whose later keys do not exist yet. A graph would replay the causal call."""
    graphs = with_phase(resolved_view(server_args).cuda_graph_config, Phase.PREFILL, backend=Backend.DISABLED)
    declare_resolution(server_args, "jitattn", chunked_prefill_size=-1, cuda_graph_config=graphs)
    warn_once("jitattn turns off chunked prefill and graphs of prefills, which would cost images their two-way mask.")
