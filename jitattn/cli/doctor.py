import dataclasses
import os
from typing import Any

import typer

import jitattn
from jitattn import store
from jitattn.aot import locking
from jitattn.cli import options
from jitattn.cli.cache import writable_cache
from jitattn.core import devices, settings
from jitattn.core.errors import CompileError, JitAttnError, LaunchError, NotBuiltError
from jitattn.core.variant import Variant
from jitattn.families import registry
from jitattn.store import Store, lockfile

_TOLERANCE = 0.03  # bfloat16 rounds results of up to 4 by up to 0.008, and the weights as much again


class _Notice(Exception):
    """Something is absent that this host may well not need."""


def _settings() -> str:
    names = [field.name for field in dataclasses.fields(settings.current())] + ["paged_decode"]
    given = {name: value for name, value in sorted(os.environ.items()) if name.startswith("JITATTN_")}
    if unknown := given.keys() - {f"JITATTN_{name.upper()}" for name in names}:
        raise _Notice(f"{', '.join(sorted(unknown))} has no effect: it is not a setting")
    return " ".join(f"{name}={value}" for name, value in given.items()) or "the defaults"


def _driver() -> str:
    if not (major := devices.driver_cuda_major()):
        raise _Notice("none. This host can build kernels with --arch. In a container, start it with --gpus all")
    return f"for CUDA {major}"


def _served_as(gpu: str) -> str:
    build = devices.build_for(gpu)
    try:
        plain = registry.recipes_for(Variant("bfloat16", "bfloat16", 128, 128), build)[0]
    except JitAttnError:
        return f"{build} (no kernels: calls run on the torch backend)"
    return f"{build} ({'hand-written' if plain.language == 'cuda' else 'Triton'} kernels)"


def _gpu() -> str:
    if not (archs := devices.device_archs()):
        raise _Notice("none is visible, so calls run on the torch backend. Check CUDA_VISIBLE_DEVICES")
    import torch

    if not torch.cuda.is_available():
        raise JitAttnError(f"torch {torch.__version__} cannot use the GPU. Install a build of torch for this driver")
    return ", ".join(f"cuda:{index} {_served_as(arch)}" for index, arch in enumerate(archs))


def _nvrtc() -> str:
    from jitattn.compiler import nvrtc

    try:
        major = nvrtc.version()[0]
    except CompileError as error:
        raise _Notice(f"only stored CUDA kernels can run. {error}") from None
    if major > (devices.driver_cuda_major() or major):
        raise JitAttnError(f"{nvrtc.name()} builds for {devices.driver_for(major)}. Run `pip install 'jitattn[cu12]'`")
    return nvrtc.name()


def _triton() -> str:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return f"triton {version('triton')}"
    except PackageNotFoundError:
        raise _Notice("only stored Triton kernels can run. Run `pip install triton`") from None


def _cache() -> str:
    cache = writable_cache()
    sizes, sound = [entry.size for entry in cache.entries()], sum(1 for _ in cache)
    summary = f"{cache.path}: {options.counted(len(sizes))}, {options.size(sum(sizes))}"
    if sound < len(sizes):
        raise _Notice(f"{summary}. This release cannot use {len(sizes) - sound}: see `jitattn cache verify`")
    existing = next(folder for folder in (cache.path, *cache.path.parents) if os.path.exists(folder))  # noqa: PTH110
    if not (existing.is_dir() and os.access(existing, os.W_OK)) and settings.current().compile != "forbid":
        raise JitAttnError(f"{summary}. It cannot be written: set JITATTN_CACHE_DIR to a writable folder")
    return summary


def _prebuilt() -> str:
    places = Store(settings.current(), None).places[:-1]
    return ", ".join(f"{place.path}: {options.counted(sum(1 for _ in place))}" for place in places) or "none"


def _lockfile() -> str:
    if not (path := settings.current().lockfile):
        return "none"
    recipes = locking.current_recipes(lockfile.read(path))
    if unpinned := set(devices.present_archs()) - {recipe.arch for recipe in recipes}:
        raise _Notice(f"{path} pins nothing for this host's GPUs. Lock it again with --arch {','.join(unpinned)}")
    return f"{path} is current: {options.counted(len(recipes))}"


def _hub() -> str:
    if not (hub := store.current().hub):
        return "none"
    index = hub.index()
    if hub.failure:
        raise JitAttnError(f"{hub.address}: {hub.failure}. To do without it, set JITATTN_HUB=off")
    return f"{hub.address}: {options.counted(len(index))}"


def _sample() -> list[Any]:
    """q, k and v of one causal request, and its output in float32."""
    import torch

    settings.configure(record="")  # these calls are no part of the user's workload
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(1, 200, heads, 128, generator=generator).bfloat16() for heads in (32, 8, 8)]
    q, k, v = (tensor.float().transpose(1, 2) for tensor in inputs)
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)
    return [tensor.to("cuda" if torch.cuda.is_available() else "cpu") for tensor in (*inputs, out)]


def _tma() -> str:
    import torch

    sample = _sample()
    if not (family := jitattn.explain(jitattn.flash_attn_func, *sample[:3], causal=True).family).startswith("sm90/"):
        return f"not needed, as calls run on {family}"
    # Heads first, and amid rows that a box reaches unless TMA clips it: NaN to load, and sevens to overwrite.
    q, k, v, expected = (
        torch.nn.functional.pad(tensor[0].transpose(0, 1), (0, 0, 16, 72), value=fill).transpose(0, 1)
        for tensor, fill in zip(sample, (torch.nan, torch.nan, torch.nan, 7), strict=True)
    )
    ends, pages = (q.new_tensor(each, dtype=torch.int32) for each in ([16, 216], [[*range(1, 18)]]))
    for keys, values, table in ((k, v, None), (k.view(-1, 16, 8, 128), v.view(-1, 16, 8, 128), pages)):
        out = torch.full_like(q, 7)
        try:
            jitattn.flash_attn_varlen_func(q, keys, values, ends, ends, causal=True, page_table=table, out=out)
            if not (out - expected).abs().max() < _TOLERANCE:
                raise LaunchError("a packed call is wrong")
        except (LaunchError, torch.AcceleratorError) as error:
            raise JitAttnError(
                "the cuda backend relies on tensor maps whose strides do not nest and whose addresses wrap modulo "
                f"2^64, which NVIDIA does not promise. JITATTN_BACKEND=triton avoids them. Report this: {error}"
            ) from None
    return "clips at a request's end, over contiguous keys and over pages"


def _call() -> str:
    q, k, v, expected = _sample()
    error = (jitattn.flash_attn_func(q, k, v, causal=True) - expected).abs().max().item()
    where = f"{jitattn.explain(jitattn.flash_attn_func, q, k, v, causal=True).backend} on {q.device.type}"
    if not error < _TOLERANCE:
        raise JitAttnError(f"{where} is off by {error:.3g}. Use another JITATTN_BACKEND, and report this")
    return f"{where}, within {error:.1e} of float32"


_CHECKS = (_settings, _driver, _gpu, _nvrtc, _triton, _cache, _prebuilt, _lockfile, _hub, _tma, _call)


def doctor() -> None:
    """Check the GPU, compilers, cache, lockfile and hub, then TMA and one call against float32."""
    failed = False
    for check in _CHECKS:
        try:
            verdict, detail = "ok", check()
        except _Notice as notice:
            verdict, detail = "note", str(notice)
        except NotBuiltError:
            verdict, detail = "note", "not run: JITATTN_COMPILE is forbid, and a kernel for 32/8 heads of 128 is absent"
        except Exception as error:  # whatever is broken, the other checks still have something to tell
            verdict, detail, failed = "FAIL", str(error), True
        print(f"{verdict:5}{check.__name__[1:]:10}{detail}", flush=True)
    if failed:
        raise typer.Exit(1)
