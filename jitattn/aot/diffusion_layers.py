"""The child process of pipeline.py: reads diffusers models' configs as JSON, and answers with their attention layers.

Each model is built on torch's meta device from diffusers' own code, and never a repository's. No two models take the
same inputs, so each attention module is then run alone, with an SDPA that notes what it is asked.
"""

import contextlib
import functools
import inspect
import itertools
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import diffusers
import torch
from torch import Tensor, nn

TOKENS = 8
MAX_MODULES = 50_000
DISPATCHER, SDPA = "dispatch_attention_fn", "scaled_dot_product_attention"

Table = dict[str, Any]
_seen: list[Table] = []


def _layer(heads: int, kv_heads: int, head_dim: int, head_dim_v: int, causal: bool) -> Table:
    return {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "head_dim_v": head_dim_v, "causal": causal}


def _attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *_: Any, **more: Any) -> Tensor:
    layer = _layer(query.shape[-3], key.shape[-3], query.shape[-1], value.shape[-1], bool(more.get("is_causal")))
    _seen.append(layer | ({} if attn_mask is None else {"masked": True}))
    return query.new_empty(*query.shape[:-1], value.shape[-1])


def _code_of(module: nn.Module) -> Any:
    """The function that computes the module's attention, if it has any."""
    processor = getattr(module, "processor", None)
    return inspect.unwrap(type(processor).__call__ if callable(processor) else type(module).forward)


def _names_in(function: Any) -> set[str]:
    return set(function.__code__.co_names) if hasattr(function, "__code__") else set()


def _inputs(module: nn.Module, function: Callable[..., Any]) -> Iterator[Table]:
    """Guesses. The widths of the queries' and the keys' inputs are among those of the module's projections."""
    projections = [each for each in module.modules() if isinstance(each, nn.Linear)]
    states = [torch.empty(1, TOKENS, width) for width in dict.fromkeys(each.in_features for each in projections)]
    first, *others = inspect.signature(function).parameters.values()
    required = {each.name: None for each in others if each.default is each.empty and each.name[-4:] != "args"}
    keys = next((each.name for each in others if each.name in ("encoder_hidden_states", "context")), None)
    for own, other in itertools.product(states, [None, *states] if keys else [None]):
        yield required | {first.name: own} | ({keys: other} if keys else {})


def _run(module: Any) -> list[Table]:
    """What the layer does after its attention need not succeed."""
    processor = getattr(module, "processor", None)
    function = functools.partial(processor.__call__, module) if callable(processor) else module.forward
    _seen.clear()
    with torch.device("meta"), torch.no_grad():
        for inputs in _inputs(module, function):
            with contextlib.suppress(Exception):
                function(**inputs)
    return list(_seen)


def _from_attributes(module: nn.Module) -> list[Table]:
    """Grouped keys may or may not be repeated for each head before the call."""

    def stated(*names: str) -> int:
        return next((value for name in names if isinstance(value := getattr(module, name, None), int)), 0)

    def width(*names: str) -> int:
        return next((each.out_features for name in names if isinstance(each := getattr(module, name, 0), nn.Linear)), 0)

    heads = stated("heads", "num_heads", "num_attention_heads", "n_heads")
    if not heads or not (
        head_dim := stated("head_dim", "dim_head", "dim_heads") or width("to_q", "to_query", "q_proj") // heads
    ):
        return []
    kv_heads = width("to_k", "to_key", "k_proj") // head_dim or heads
    masks = [False, True] if "is_causal=True" in inspect.getsource(_code_of(module)) else [False]
    return [_layer(heads, each, head_dim, head_dim, causal) for each in (heads, kv_heads) for causal in masks]


def _has_masks(model: nn.Module) -> bool:
    """Nearly every block can pass a mask on, so only one that the model takes, or that a block makes, is a sign."""
    for kind in set(map(type, model.modules())):
        for method in filter(inspect.isfunction, vars(kind).values()):
            code = inspect.unwrap(method).__code__
            if any("mask" in name for name in code.co_varnames[0 if kind is type(model) else code.co_argcount :]):
                return True
    return False


def _kinds(model: nn.Module) -> dict[object, nn.Module]:
    """One module of each kind, as most blocks are alike."""
    return {
        (type(each), _code_of(each), getattr(each, "heads", 0), *(weight.shape for weight in each.parameters())): each
        for each in model.modules()
        if _names_in(_code_of(each)) & {DISPATCHER, SDPA}
    }


def _layers_of(model: nn.Module, is_main: bool) -> Table:
    """A denoiser that never calls the dispatcher, such as a UNet, can reach jitattn only as SDPA."""
    layers, notes, modules, has_masks = [], [], list(_kinds(model).values()), _has_masks(model)
    dispatching = [module for module in modules if DISPATCHER in _names_in(_code_of(module))]
    for module in modules if is_main else dispatching:
        name, code = type(module).__name__, _code_of(module)
        if module not in dispatching:
            bypass = f"{code.__qualname__.partition('.')[0]} calls torch's SDPA itself, whatever the attention backend"
            if dispatching:
                notes.append(f"{bypass}, so it is left out.")
                continue
            notes.append(f"{bypass}. Its kernels serve only where jitattn.compat.torch takes that function's place.")
        if not (found := _run(module)):
            notes.append(f"{name} could not be run alone, so its sizes are read from its attributes.")
            if not (found := _from_attributes(module)):
                return {"error": f"{name} could not be run, and does not state its sizes"}
        masked = has_masks and any("mask" in each for each in code.__code__.co_varnames)
        layers += [{"masked": masked} | layer for layer in found]
    return {"layers": list({json.dumps(each): each for each in layers}.values()), "notes": list(dict.fromkeys(notes))}


def _class_of(library: str, name: str) -> Any:
    """A library that is not diffusers is one of its pipelines' packages, or else code in the repository."""
    return getattr(diffusers if library == "diffusers" else getattr(diffusers.pipelines, library, None), name, None)


def _build(kind: Any, config: Table) -> Any:
    count = itertools.count()

    def refuse_too_many(*_: object) -> None:
        if next(count) > MAX_MODULES:
            raise OverflowError(f"it has more than the limit of {MAX_MODULES} modules")

    with torch.device("meta"), nn.modules.module.register_module_module_registration_hook(refuse_too_many):
        return kind.from_config({key: value for key, value in config.items() if key != "quantization_config"}).eval()


def _suspect(config: Table, parameters: Mapping[str, inspect.Parameter]) -> str:
    """torch's errors name no key."""
    for key, value in config.items():
        if key in parameters and type(parameters[key].default) is int and not isinstance(value, int | list):
            return f"; {key} is {json.dumps(value)[:80]}, where it expects an integer"
    return ""


def answer_for(question: Table) -> Table:
    """Has `layers` and `notes`, or an `error`; and `keys`, the class's own, if there is a config to build."""
    kind = _class_of(question["library"], question["class"])
    if not isinstance(kind, type):
        name = f"{question['library']}.{question['class']}"[:100]
        return {"error": f"diffusers {diffusers.__version__} has no {name!r}, and a repository's own code is not run"}
    if not issubclass(kind, diffusers.ModelMixin):
        return {}
    if question["config"] is None:
        return {"error": "the file is missing"}
    parameters = inspect.signature(kind.__init__).parameters
    keys = {"keys": list(parameters)}
    try:
        return keys | _layers_of(_build(kind, question["config"]), question["is_main"])
    except Exception as error:
        cause, suspect = " ".join(str(error).split())[:300], _suspect(question["config"], parameters)
        return keys | {"error": f"diffusers cannot build it ({cause}){suspect}"}


def main() -> None:
    nn.functional.scaled_dot_product_attention = _attention
    with contextlib.redirect_stdout(sys.stderr):
        answers = list(map(answer_for, json.load(sys.stdin)))
    json.dump(answers, sys.stdout)


if __name__ == "__main__":
    main()
