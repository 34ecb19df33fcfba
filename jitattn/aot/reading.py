"""From a `--config` of any kind to what it asks for."""

from jitattn.aot import folders, kv_cache_scheme, mistral_params, model_config, pipeline, training, warmup_file
from jitattn.aot.folders import Folder, OnDisk, OnHub
from jitattn.aot.needs import Needs
from jitattn.core import config_files, settings
from jitattn.core.config_files import Table
from jitattn.core.errors import InputError
from jitattn.core.log import warn_once

_MODEL_FILES = ("model_index.json", "config.json", "params.json")


def _of_model(document: Table, folder: Folder, name: str, overrides: warmup_file.Choices) -> Needs:
    origin = folder.origin(name)
    if pipeline.is_diffusers(document):
        return Needs(pipeline.entries(document, folder, name, overrides), [])
    layers = (mistral_params.layers if mistral_params.is_params(document) else model_config.layers)(document, origin)
    if True in overrides.get("train", ()):
        overrides = {**overrides, "dropout": (training.dropout_of(document),)}
    needs = model_config.needs_of(layers, document, overrides, origin)
    if "kv_dtype" in overrides:
        return needs
    return kv_cache_scheme.applied(needs, document, folder if name in _MODEL_FILES else None, origin)


def _is_model(document: Table) -> bool:
    return model_config.is_model(document) or pipeline.is_diffusers(document) or mistral_params.is_params(document)


def needs_of(config: str, overrides: warmup_file.Choices, for_server: bool = False) -> Needs:
    path = settings.parse_path(config)
    folder: Folder
    if path.is_dir() or (not path.exists() and folders.is_hub_name(config)):
        folder = OnDisk(path) if path.is_dir() else OnHub(config)
        syntax, (name, document) = "JSON", folders.first_of(folder, _MODEL_FILES)
    else:
        folder, name, text = OnDisk(path.parent), path.name, config_files.read_text(path)
        document = config_files.parse(text, syntax := config_files.syntax_of(path, text), str(path))
    origin = folder.origin(name)
    if "kernel" in document and "jitattn" in document:
        raise InputError(f"{origin} is a lockfile. Pass it as --lockfile.")
    if not _is_model(document):
        return Needs(warmup_file.entries(document, overrides, origin), [])
    if syntax != "JSON":
        raise InputError(f"{origin} has the keys of a model's config, which must be JSON.")
    if for_server and pipeline.is_diffusers(document):
        raise InputError(f"{origin} is of diffusers, which neither server's plugin serves. Leave out --server.")
    if for_server and not model_config.is_16_bit(document):  # a server then picks one by the model's family and task
        overrides = {"dtype": ("bfloat16", "float16"), **overrides}
    try:
        return _of_model(document, folder, name, overrides)
    finally:
        if isinstance(folder, OnHub) and folder.failure:  # a file that seems absent may only be out of reach
            warn_once(f"Only the files of {config} that are at hand are read, since {folder.failure}.")
