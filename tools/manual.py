"""A hook of MkDocs. In a page of docs/, a line `<!-- generated: NAME -->` becomes the text of `SECTIONS[NAME]`."""

import importlib
import inspect
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from enum import Enum
from inspect import Parameter
from typing import Any, Unpack, get_args, get_origin

import jitattn
from jitattn.core import options
from jitattn.core.dtypes import FP8
from jitattn.core.options import OPTIONS, Op, Option
from jitattn.core.targets import parse_arch
from jitattn.core.variant import Variant
from jitattn.families import registry
from jitattn.families.family import Family
from jitattn.families.registry import OWN, Backend

MARKER = re.compile(r"^<!-- generated: (\w+) -->$", re.MULTILINE)
_WIDTH = 88

# A public name stands under the first title whose prefixes fit the module that defines it.
_TOPICS = {
    "Attention functions": ("jitattn.api.flash", "jitattn.api.sparse"),
    "Plan and run": ("jitattn.api.wrappers", "jitattn.api.merge"),
    "Block masks": ("jitattn.hooks",),
    "Choosing a backend": ("jitattn.api.selection", "jitattn.dispatch", "jitattn.families"),
    "The decode gate": ("jitattn.api.decode_gate", "jitattn.api.paged_decode"),
    "Warm-up, settings and errors": ("",),
}
_MODULES = ("jitattn.binding", "jitattn.integrations.transformers", "jitattn.integrations.vllm")

_GROUPS = {
    "Operands": options.OPERANDS,
    "Scores and masks": options.SCORES,
    "Lengths and caches": options.LENGTHS,
    "Appending": options.APPENDING,
    "Scheduling": options.SCHEDULING,
    "Sparse attention": options.SPARSE,
}

_GPUS = ("A100", "A10", "L4", "H100", "B200", "RTX 5090")
_PLAIN = Variant("bfloat16", "bfloat16", 128, 128, mask="causal")
_PAGED = replace(_PLAIN, page_size=16)
_MLA = replace(_PAGED, head_dim=64, head_dim_v=512, qv=True)
_LAYERS = {
    "Unpaged": _PLAIN,
    "Paged": _PAGED,
    "fp8 cache": replace(_PAGED, kv_dtype=FP8),
    "MLA": _MLA,
    "MLA, fp8 cache": replace(_MLA, kv_dtype=FP8),
    "Sparse": Variant("bfloat16", "bfloat16", 576, 512, indices=True),
    "Head size 512": replace(_PAGED, head_dim=512, head_dim_v=512),
    "Block mask": replace(_PLAIN, blocks="shared"),
    "RoPE as keys are read": replace(_PAGED, rope=True),
    "Head size 100": replace(_PLAIN, head_dim=100, head_dim_v=100),
    "float32": replace(_PLAIN, dtype="float32", kv_dtype="float32"),
}


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _code(*names: str) -> str:
    return ", ".join(f"`{name}`" for name in names if name)


def _parameters(function: Callable[..., Any]) -> Iterator[Parameter]:
    """Without `self`, and with the keywords of an `Unpack` spelled out."""
    for each in inspect.signature(function).parameters.values():
        if get_origin(each.annotation) is Unpack:
            for name, annotation in get_args(each.annotation)[0].__annotations__.items():
                yield Parameter(name, Parameter.KEYWORD_ONLY, default=..., annotation=annotation)
        elif each.name != "self":
            yield each


def _plain(text: str) -> str:
    """Types without their modules and quotes."""
    text = re.sub(r"\b(?:(?:jitattn|collections|typing|os)(?:\.\w+)*\.|torch\.(?=Tensor))", "", text)
    text = re.sub(r"ForwardRef\(('.*?')[^)]*\)", r"\1", text)
    return re.sub(r"(?<=[:>] )'(.*?)'", r"\1", text).replace("= Ellipsis", "= ...")


def _signature(name: str, function: Callable[..., Any]) -> str:
    """With a line for each parameter if it is long. The result is the function's own, even if it wraps another."""
    inside = _plain(str(inspect.Signature(list(_parameters(function))))[1:-1])
    result = _plain(f" -> {inspect.formatannotation(function.__annotations__.get('return', Any))}")
    if len(name + inside + result) > _WIDTH:
        inside = "\n" + "".join(f"    {each},\n" for each in re.split(r", (?=\*|/|\w+:)", inside))
    return f"```python\n{name}({inside}){result}\n```"


def _entry(name: str, value: Any, level: int = 3) -> Iterator[str]:
    yield f"{'#' * level} `{name}`"
    if inspect.isroutine(value):
        yield _signature(name.rpartition(".")[2], value)
    elif hasattr(value, "plan"):  # callers construct the wrappers, and get the other classes from functions
        yield _signature(name, value.__init__)
    if callable(value) or isinstance(value, property):
        yield inspect.cleandoc(value.__doc__ or "")
    if inspect.isclass(value):
        yield from _members(name, value)


def _members(name: str, cls: Any) -> Iterator[str]:
    if issubclass(cls, Enum):
        yield f"Members: {_code(*cls.__members__)}."
    elif issubclass(cls, tuple):
        yield f"Fields: {_code(*vars(cls)['_fields'])}."
    else:
        public = [(key, member) for key, member in inspect.getmembers(cls) if not key.startswith("_")]
        for key, member in sorted(public, key=lambda each: each[0] not in ("plan", "run")):
            if inspect.isfunction(member) and key != member.__name__ and dict(public).get(member.__name__) is member:
                yield from (f"#### `{name}.{key}`", f"Another name for `{member.__name__}`.")
            elif inspect.isfunction(member) or inspect.ismethod(member) or isinstance(member, property):
                yield from _entry(f"{name}.{key}", member, level=4)


def python() -> Iterator[str]:
    left = {name: getattr(jitattn, name) for name in jitattn.__all__}
    for title, prefixes in _TOPICS.items():
        yield f"## {title}"
        for name in [name for name, value in left.items() if getattr(value, "__module__", "").startswith(prefixes)]:
            yield from _entry(name, left.pop(name))
    for module in map(importlib.import_module, _MODULES):
        yield from (f"## `{module.__name__}`", inspect.cleandoc(module.__doc__ or ""))
        # The binding exports nothing, as its functions are called through tvm-ffi.
        own = (name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__)
        for name in module.__all__ or [name for name in own if not name.startswith("_")]:
            yield from _entry(name, getattr(module, name))


def _name_of(option: Option) -> str:
    return option.shown_as or option.name


def arguments() -> Iterator[str]:
    """An option outside the groups is shown if a family can refuse it, since the refusal names it."""
    grouped = {each.name for group in _GROUPS.values() for each in group}
    others = [each for each in OPTIONS.values() if each.name not in grouped and each.ops]
    for title, group in {**_GROUPS, "Set by the wrappers or by autograd": others}.items():
        rows = [
            (_code(_name_of(o)), o.kind.name, _code(repr(o.default)), o.doc, _code(o.tag), _code(o.file_key))
            for o in group
        ]
        yield f"## {title}"
        yield _table(("Argument", "Kind", "Default", "Meaning", "Tag", "Warm-up key"), rows)


def _families(backends: Iterable[Backend]) -> list[tuple[Backend, Family]]:
    return [(backend, family) for backend in backends for family in registry.families_of(backend)]


def _serving(variant: Variant, arch: str) -> str:
    """The families of the first backend that has any. Other libraries are not asked: that could start a download."""
    for backend in OWN:
        found = registry.candidates(backend, Op.FORWARD, variant, arch)
        if names := [each.name for each in found if not each.variant_refusal(variant, arch)]:
            return _code(*names)
    raise LookupError(f"No family serves {variant.name} on {arch}.")


def gpus() -> Iterator[str]:
    """GPUs that get the same families share a column."""
    columns: dict[tuple[str, ...], list[str]] = {}
    for gpu in _GPUS:
        columns.setdefault(tuple(_serving(each, parse_arch(gpu)) for each in _LAYERS.values()), []).append(gpu)
    yield _table(("Layer", *map(", ".join, columns.values())), zip(_LAYERS, *columns, strict=True))


def _targets(archs: Collection[str]) -> str:
    return _code(*sorted(archs, key=lambda arch: int(re.sub(r"\D", "", arch) or 0))) or "Any device"


def families() -> Iterator[str]:
    header = ("Family", "Backend", "Does", "Targets", "Dtypes", "Head sizes", "Only with")
    rows = [
        (
            *(_code(family.name), _code(backend), family.op, _targets(family.archs), ", ".join(family.serves.dtypes)),
            *(family.serves.head_dims_in_words, _code(*sorted(family.serves.needs))),
        )
        for backend, family in _families(Backend)
    ]
    yield _table(header, rows)


def served() -> Iterator[str]:
    for op in (Op.FORWARD, Op.BACKWARD, Op.APPEND):
        columns = [family for _, family in _families(Backend) if family.op is op]
        rows = [
            (
                _code(_name_of(each) + "=False" * (each.default is True)),
                *("✓" * (each.name in family.serves.options) for family in columns),
            )
            for each in OPTIONS.values()
            if op in each.ops
        ]
        yield _table(("Option", *(_code(family.name) for family in columns)), rows)


SECTIONS = {each.__name__: each for each in (python, arguments, gpus, families, served)}


def on_page_markdown(markdown: str, **_: object) -> str:
    return MARKER.sub(lambda found: "\n\n".join(filter(None, SECTIONS[found[1]]())), markdown)
