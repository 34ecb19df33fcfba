"""The KV cache that a quantized checkpoint asks a server for."""

from dataclasses import replace

from jitattn.aot.folders import Folder
from jitattn.aot.model_keys import refuse_typos, section
from jitattn.aot.needs import Needs, Unserved
from jitattn.core import config_files
from jitattn.core.config_files import Table
from jitattn.core.dtypes import FP8

# Of transformers, of early compressed-tensors, and of Mistral and ModelOpt.
_SECTIONS = ("quantization_config", "compression_config", "quantization")
_KEYS = ("kv_cache_scheme", "kv_cache_quant_algo")


def _scheme_in(table: Table, origin: str) -> object:
    refuse_typos(table, ("quantization_config", *_KEYS), origin)
    inner = [table[key] for key in (*_SECTIONS, "text_config") if isinstance(table.get(key), dict)]
    return next(filter(None, [*map(table.get, _KEYS), *(_scheme_in(each, origin) for each in inner)]), None)


def _word(value: object) -> str:
    return config_files.brief(value).strip("' ").lower()


def applied(needs: Needs, config: Table, folder: Folder | None, origin: str) -> Needs:
    """The decoder's layers get an fp8 cache beside the 16-bit one, which transformers would still use."""
    scheme = _scheme_in(config, origin)
    if folder and not section(config, "quantization_config", origin):  # older ModelOpt keeps a file of its own
        scheme = scheme or _scheme_in(folder.find(name := "hf_quant_config.json") or {}, folder.origin(name))
    if not scheme or _word(scheme) in ("none", "auto"):
        return needs
    if isinstance(scheme, dict):
        is_fp8 = _word(scheme.get("type")) == "float" and _word(scheme.get("num_bits")) in ("8", "8.0")
        scheme = {key: scheme.get(key) for key in ("type", "num_bits")}
    else:
        is_fp8 = _word(scheme) == "fp8"
    if not is_fp8:
        reason = f"it is quantized as {config_files.brief(scheme)}, and not as fp8. --kv-dtype overrides that."
        return Needs(needs.entries, [*needs.unserved, Unserved(f"the KV cache of {origin}", reason)])
    added = [replace(entry, kv_dtype=FP8) for entry in needs.entries if entry.layer.causal and not entry.layer.hooks]
    return Needs([*needs.entries, *added], needs.unserved)
