"""The names under which transformers finds jitattn."""

import functools
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from jitattn.integrations.transformers import batching
from jitattn.integrations.transformers.attention import attend
from jitattn.integrations.transformers.masks import make_mask
from jitattn.integrations.transformers.variants import Hook, UserVariant

# transformers takes a name that holds one of these for one of its own, or for a repository of kernels.
_RESERVED = ("flash", "sdpa", "flex_attention", "/", "|")

_variants: set[str] = set()


def install(name: str, function: Any, has_hooks: bool = False) -> None:
    AttentionInterface.register(name, function)
    AttentionMaskInterface.register(name, make_mask)
    batching.admit(name, function, has_hooks)


def register(name: str, *, score_mod: Hook | None = None, mask_mod: Hook | None = None) -> None:
    """Makes `attn_implementation=name` the model's own attention, with these hooks added in every layer.

    The hooks have FlexAttention's form. `b` is the row of the batch, and `q_idx` and `kv_idx` are positions in the
    tokens' own sequence, whatever its padding, packing or cache. Registering a name again replaces its hooks.
    """
    _check_name(name)
    for keyword, hook in (("score_mod", score_mod), ("mask_mod", mask_mod)):
        if hook is not None and not callable(hook):
            raise TypeError(f"{keyword} has type {type(hook).__name__}, but must be a function or None.")
    if score_mod is None and mask_mod is None:
        _variants.discard(name)
        install(name, attend)
        return
    _refuse_models_that_would_drop_hooks()
    _variants.add(name)
    install(name, functools.partial(attend, _variant=UserVariant(name, score_mod, mask_mod)), has_hooks=True)


def _check_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"name has type {type(name).__name__}, but must be a str.")
    is_a_user_s = name != "jitattn" and ALL_MASK_ATTENTION_FUNCTIONS.get(name) is make_mask
    if not name or name == "eager" or (name in ALL_ATTENTION_FUNCTIONS and not is_a_user_s):
        raise ValueError(f"name is {name!r}, which is {'taken' if name else 'empty'}. Choose another.")
    for part in _RESERVED:
        if part in name:
            raise ValueError(f"name is {name!r}, but transformers gives {part!r} in a name a meaning. Leave it out.")


@functools.cache
def _refuse_models_that_would_drop_hooks() -> None:
    """transformers accepts a registered name for any model, even one whose layers never look it up."""
    choose = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(choose)
    def choose_or_refuse(model: Any, requested_attention: str | None, *others: Any, **keywords: Any) -> str:
        if requested_attention in _variants and _has_attention_of_its_own(model):
            raise NotImplementedError(
                f"{type(model).__name__} computes attention by itself, so it would leave out the hooks of "
                f"attn_implementation={requested_attention!r}. Choose a model that uses AttentionInterface."
            )
        return choose(model, requested_attention, *others, **keywords)

    PreTrainedModel.get_correct_attn_implementation = choose_or_refuse  # type: ignore[method-assign, assignment]


def _has_attention_of_its_own(model: Any) -> bool:
    """transformers judges a class by its file, so a user's subclass is judged by the classes that it derives from."""
    classes: Any = type(model).__mro__
    known = (each for each in classes if each.__module__.startswith(("transformers.models.", "transformers_modules.")))
    return any(issubclass(each, PreTrainedModel) and not each._can_set_attn_implementation() for each in known)
