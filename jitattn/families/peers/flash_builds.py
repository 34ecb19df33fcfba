"""Finding a build of FlashAttention-3: on the hub, or else installed."""

import contextlib
import functools
import importlib
import inspect
import json
import threading
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from jitattn.core import settings
from jitattn.core.log import logger, warn_once
from jitattn.store import hub

REPOSITORY, REVISION = "kernels-community/sgl-flash-attn3", "v1"
PATIENCE_SECONDS = 10.0

# The interface of each, and the module that lists what was left out of it.
_INSTALLED = {
    "sgl_kernel.flash_attn": None,
    "flash_attn_interface": "flash_attn_config",
    "fa3_fwd_interface": "fa3_fwd_config",
}


@dataclass(frozen=True)
class Build:
    name: str
    module: ModuleType
    varlen_lse_keyword: str
    takes_sinks: bool
    disabled: frozenset[str]  # as its build flags end: FP16, LOCAL, PAGEDKV and so on


def find() -> Build | str:
    """The build to use, or why there is none. Neither answer is sought twice."""
    chosen = settings.current()
    return _find(chosen.cache_dir / "kernels.lock", may_download=chosen.hub != "off")


@functools.cache
def _find(lockfile: Path, may_download: bool) -> Build | str:
    try:
        module = _from_hub(lockfile, may_download)
        build = installed() if module is None else described(REPOSITORY, module, None)
    except Exception as error:  # the client, its transport and the build's own code each have their errors
        build = installed()
        instead = "No build is installed" if isinstance(build, str) else f"Using {build.name}"
        warn_once(f"{REPOSITORY} cannot be had from the hub. {instead}. {hub.reason(error)}.")
    if isinstance(build, Build):
        logger.info("FlashAttention-3 is %s", build.name)
    return build


def _from_hub(lockfile: Path, may_download: bool) -> Any:
    """The build's module, or None if the hub is off and there is no lock."""
    if not lockfile.exists():
        return _downloaded(REVISION) if may_download else None
    kernels = importlib.import_module("kernels")
    try:
        return kernels.load_kernel(REPOSITORY, lockfile=lockfile)  # only what was downloaded before
    except Exception:
        if not may_download:
            raise
    return _downloaded(_locked_commit(lockfile))


def _downloaded(revision: str) -> Any:
    """The client waits for ever on a silent hub, and a download can have no deadline. So a question goes first."""
    from huggingface_hub import HfApi

    def ask() -> None:
        with contextlib.suppress(Exception):  # any answer will do: the client explains a bad one
            HfApi().repo_info(REPOSITORY, repo_type="kernel", revision=revision, timeout=2 * PATIENCE_SECONDS)

    kernels = importlib.import_module("kernels")
    asking = threading.Thread(target=ask, daemon=True)
    asking.start()
    asking.join(PATIENCE_SECONDS)
    if asking.is_alive():
        raise TimeoutError(f"It did not answer in {PATIENCE_SECONDS:g} s")
    return kernels.get_kernel(REPOSITORY, revision=revision)


def _locked_commit(lockfile: Path) -> str:
    """The file has had two forms, and each release of the client reads only one."""
    with contextlib.suppress(ValueError, LookupError, AttributeError, TypeError):
        for entry in json.loads(lockfile.read_text(encoding="utf-8-sig")):
            if entry.get("repo_id") == REPOSITORY:
                return str(entry["sha"])
            if entry.get("dependency", {}).get("repo-id") == REPOSITORY:
                return str(entry["lock"]["commit"])
    raise ValueError(f"{lockfile} does not lock it. Write it again with `kernels lock`")


@functools.cache
def installed() -> Build | str:
    failures = []
    for name, config in _INSTALLED.items():
        try:
            return described(name, importlib.import_module(name), config)
        except Exception as error:  # a build for another torch fails in many ways
            first_line = str(error).strip().partition("\n")[0]
            failures.append(f"{name}: {first_line}")
    return f"no build of FlashAttention-3 loads ({'; '.join(failures)}). Run `pip install kernels`, or install one"


def described(name: str, module: ModuleType, config: str | None) -> Build:
    if module.__name__.startswith("jitattn."):
        raise ImportError("it is jitattn's own, from jitattn.compat.install()")
    keywords = inspect.signature(module.flash_attn_varlen_func).parameters
    keyword = "return_softmax_lse" if "return_softmax_lse" in keywords else "return_attn_probs"
    for needed in (keyword, "attention_chunk"):  # of all that is passed, these came last
        if needed not in keywords:
            raise ImportError(f"it is too old to take {needed}")
    flags = {}
    if config:
        with contextlib.suppress(ImportError):  # an older build has no list, and raises for what it lacks
            flags = importlib.import_module(config).CONFIG["build_flags"]
    disabled = frozenset(flag.partition("_DISABLE_")[2] for flag, on in flags.items() if on and "_DISABLE_" in flag)
    return Build(name, module, keyword, "sinks" in keywords, disabled)
