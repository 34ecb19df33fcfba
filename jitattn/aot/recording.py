"""What warm-up learns from the calls of a running process."""

import io
import json
from dataclasses import replace
from pathlib import Path

from jitattn import store
from jitattn.aot import warmup_file
from jitattn.aot.layer import Entry, Layer
from jitattn.core import config_files, settings
from jitattn.core.dtypes import FP8
from jitattn.core.errors import JitAttnError
from jitattn.core.log import warn_once
from jitattn.core.options import IN_FILES, Op
from jitattn.core.problem import Problem
from jitattn.core.targets import HOPPER
from jitattn.hooks.ir.custom_mask import with_custom_mask
from jitattn.store import files, search


def note(problem: Problem) -> None:
    """Called for each new kind of call, before its kernels are obtained."""
    chosen = settings.current()
    search.covering_entry.set(lambda: config_files.toml_tables("layer", [entry_of(problem).table()]))
    if chosen.lockfile:
        check_lockfile(problem.device.build)
    if chosen.record:
        _record(entry_of(problem), chosen.record)


def entry_of(problem: Problem) -> Entry:
    variant, arch = problem.variant, problem.device.build
    causal = problem.window_right == 0
    is_custom = (problem.window_right, problem.attention_chunk, variant.blocks) == (-1, 0, "none")
    is_custom = is_custom and variant.hooks == with_custom_mask(None)
    recorded = vars(problem) | dict.fromkeys(vars(problem.layouts), True)  # of a tensor, only that there is one
    layer = Layer(
        heads=problem.heads,
        kv_heads=problem.kv_heads,
        head_dim=variant.head_dim + variant.head_dim_v * variant.qv,
        head_dim_v=variant.head_dim_v,
        causal=causal,
        window=(-1, -1) if causal and problem.window_left < 0 else (problem.window_left, problem.window_right),
        **{each.file_key: recorded[each.name] for each in IN_FILES if each.name in recorded},
        custom_mask=is_custom,
        block_mask=variant.blocks,
        train=problem.op is Op.BACKWARD,
        hooks=variant.hooks.to_json() if variant.hooks and not is_custom else "",
    )
    pages = (variant.page_size,) if variant.page_size else ()
    return Entry(layer, arch=(arch,) if arch else (), dtype=variant.dtype, kv_dtype=variant.kv_dtype, page_size=pages)


@settings.remembered
def check_lockfile(arch: str) -> None:
    """Matching kernels one by one is not enough: one that a release has renamed would be unpinned in silence."""
    from jitattn.aot import locking

    if lock := store.current().lockfile:
        locking.current_recipes(lock, arch)


def _has_kernels(entry: Entry) -> bool:
    """On Hopper, which has them all. Warm-up reads float32 as bfloat16."""
    from jitattn.aot import build_list

    kv_dtype = FP8 if entry.kv_dtype == FP8 else "bfloat16"
    try:
        return bool(build_list.recipes([replace(entry, arch=(HOPPER,), dtype="bfloat16", kv_dtype=kv_dtype)]))
    except JitAttnError:
        return False


def _with_layers(text: str, syntax: str, document: config_files.Table, added: list[config_files.Table]) -> str:
    """In the file's own syntax, and with its comments."""
    if syntax == "TOML":
        return (text.strip() + "\n" + config_files.toml_tables("layer", added)).lstrip()
    if syntax == "JSON" or (text.lstrip().startswith("{") and "#" not in text):  # JSON is YAML too
        return json.dumps(document | {"layer": [*warmup_file.layer_tables(document, ""), *added]}, indent=2) + "\n"
    from ruamel.yaml import YAML

    yaml, written = YAML(), io.StringIO()
    yaml.preserve_quotes, yaml.default_flow_style, yaml.width = True, None, config_files.MAX_BYTES
    commented = yaml.load(text) or {}
    commented["layer"] = warmup_file.layer_tables(commented, "")
    commented["layer"].extend(added)
    yaml.dump(commented, written)
    return written.getvalue()


def _with_entry(text: str, entry: Entry, path: Path) -> str:
    syntax = config_files.syntax_of(path, text)
    document = config_files.parse(text, syntax, str(path)) if text.strip() else {}
    if document:
        warmup_file.entries(document, {}, str(path))  # a file that is not a warm-up file is never written to
    tables = warmup_file.layer_tables(document, str(path))
    # The file's own defaults must not reach the new layer.
    table = entry.table() | {key: value for key, value in entry.table(defaults=True).items() if key in document}
    if table in tables:
        return text
    added = [{}, table] if document and not tables else [table]  # the top level was itself a layer
    text, origin = _with_layers(text, syntax, document, added), f"{path}, with a layer added,"
    warmup_file.entries(config_files.parse(config_files.decode(text.encode(), origin), syntax, origin), {}, origin)
    return text


@settings.remembered
def _record(entry: Entry, path: Path) -> None:
    if not _has_kernels(entry):  # it would make the whole file fail
        warn_once(f"JITATTN_RECORD leaves out the layer ({entry.layer}), which only the torch backend serves.")
        return
    path = path.resolve()
    try:
        with files.locked(path.with_name(f".{path.name}.lock")):
            before = config_files.read_text(path) if path.exists() else ""
            if (after := _with_entry(before, entry, path)) != before:
                files.save(path, after.encode())
    except (OSError, JitAttnError) as error:
        warn_once(f"JITATTN_RECORD: nothing can be added to {path}. {error}")
