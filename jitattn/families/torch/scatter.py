"""Writes tokens to their slots of a cache."""

import torch
from torch import Tensor

from jitattn.core.problem import Arguments, Problem
from jitattn.families.torch.addressing import address, as_rows, write


def run(problem: Problem, operands: Arguments) -> None:
    scatter(vars(operands), problem.first_slot)


@torch.no_grad()
def scatter(tensors: dict[str, Tensor], first_slot: int) -> None:
    k, slots = tensors["k"], tensors.get("slots")
    slots = torch.arange(len(k), device=k.device) if slots is None else slots.long()
    for name in "kv":
        if (new := tensors.get(name)) is not None and (cache := as_rows(tensors[f"{name}_cache"])).numel():
            pages, page_size = cache.shape[:2]
            wanted, new = (slots >= first_slot) & (slots < pages * page_size), new[: len(slots)]
            if cache.dtype == torch.float8_e4m3fn:
                new = new if new.dtype == cache.dtype else quantised(new, tensors.get(f"{name}_descale"))
                new, cache = new.view(torch.uint8), cache.view(torch.uint8)  # Inductor cannot select among fp8
            write(cache, address(slots // page_size, slots % page_size, wanted), wanted, new)


def quantised(new: Tensor, descale: Tensor | None) -> Tensor:
    """By the reciprocal, as in the kernels. fp8 has no infinity."""
    scaled = new.float() if descale is None else new.float() * descale.reciprocal().reshape(-1, 1)
    limits = torch.finfo(torch.float8_e4m3fn)
    return scaled.clamp(limits.min, limits.max).to(torch.float8_e4m3fn)
