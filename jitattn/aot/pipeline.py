"""The attention layers of a diffusers pipeline, from its model_index.json, or of one of its models."""

import re
from dataclasses import replace
from importlib.util import find_spec

from jitattn.aot import asking, model_keys, tensor_masks, warmup_file
from jitattn.aot.folders import Folder
from jitattn.aot.layer import Entry
from jitattn.core import config_files
from jitattn.core.config_files import Table
from jitattn.core.errors import InputError
from jitattn.core.log import warn_once

MAX_COMPONENTS = 32
_DENOISER = re.compile("transformer|unet")


def is_diffusers(document: Table) -> bool:
    return "_diffusers_version" in document or ("_class_name" in document and "model_type" not in document)


def _is_component(value: object) -> bool:
    """[library, class], where a component that the pipeline does without has two nulls."""
    return isinstance(value, list) and len(value) == 2 and all(isinstance(each, str) for each in value)


def _questions(index: Table, folder: Folder, origin: str) -> dict[str, Table]:
    """By the origin of each config."""
    components = {name: value for name, value in index.items() if _is_component(value) and name[:1] != "_"}
    if len(components) > MAX_COMPONENTS:
        raise InputError(f"{origin} has more than the limit of {MAX_COMPONENTS} components.")
    questions, encoders = {}, []
    for name, value in index.items():
        if name not in components and _DENOISER.match(name) and isinstance(value, str | list) and any(value):
            raise InputError(f"{origin}: {name} is {config_files.brief(value)}, but must be [library, class].")
    for name, (library, kind) in components.items():
        if not re.fullmatch(r"\w{1,100}", name, re.ASCII):
            raise InputError(f"{origin}: the component {config_files.brief(name)} must be the name of a folder.")
        if library == "transformers":
            encoders += [name] * (not re.search("Tokenizer|Processor|Extractor", kind))
        else:
            config, is_main = folder.find(path := f"{name}/config.json"), bool(_DENOISER.search(name))
            questions[folder.origin(path)] = {"library": library, "class": kind, "config": config, "is_main": is_main}
    if encoders:
        warn_once(
            f"{origin}: diffusers' attention backend does not reach {', '.join(encoders)}. If you load one with "
            "attn_implementation='jitattn', pass its folder as another --config."
        )
    return questions


def _tables(question: Table, answer: Table, origin: str) -> list[Table]:
    keys = answer.get("keys", [])
    model_keys.refuse_typos(question["config"] or {}, [key for key in keys if "head" in key], origin, keys)
    if "error" in answer and (question["is_main"] or keys):
        raise InputError(f"The attention layers of {origin} cannot be told: {answer['error']}. {asking.WRITE_IT}")
    if "error" in answer:
        warn_once(f"{origin} is left out: {answer['error']}.")
    for note in answer.get("notes", ()):
        warn_once(f"{origin}: {note}")
    return list(answer.get("layers", ()))


def _entries(table: Table, overrides: warmup_file.Choices, origin: str) -> list[Entry]:
    """These models keep no cache. Which dtype a mask has shows only in a run, so each kind is built."""
    sizes = {key: value for key, value in table.items() if key != "masked"}
    plain = warmup_file.entries(sizes, {**overrides, "kv_dtype": ("auto",), "page_size": ()}, origin)
    return plain + [
        replace(entry, layer=replace(entry.layer, hooks=tensor_masks.hooks_for(dtype).to_json()))
        for entry in plain * table["masked"]
        for dtype in ("bool", entry.dtype, "float32")
    ]


def entries(document: Table, folder: Folder, name: str, overrides: warmup_file.Choices) -> list[Entry]:
    origin, kind = folder.origin(name), str(document.get("_class_name"))
    if not find_spec("diffusers"):
        raise InputError(f"{origin} is for diffusers, which is not installed. Run `pip install diffusers`.")
    if name == "model_index.json" or "Pipeline" in kind:
        questions = _questions(document, folder, origin)
    elif "_class_name" not in document:
        raise InputError(f"{origin} lacks _class_name, which names the model's class in diffusers.")
    else:
        questions = {origin: {"library": "diffusers", "class": kind, "config": document, "is_main": True}}
    for place, question in questions.items():
        asking.check_depth(question["config"] or {}, place)
    answers = asking.ask("diffusers", list(questions.values()))
    found = [
        entry
        for (place, question), answer in zip(questions.items(), answers, strict=True)
        for table in _tables(question, answer, place)
        for entry in _entries(table, overrides, place)
    ]
    if not found:
        raise InputError(f"{origin} has no attention layer that could reach jitattn.")
    if "dtype" not in overrides:
        warn_once(f"{origin} gives no dtype. Building for bfloat16; --dtype overrides it.")
    return found
