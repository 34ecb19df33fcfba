"""Tensors with awkward strides, surrounded by poison."""

import torch

# A NaN in every 16- and 32-bit float type that no arithmetic produces, so writing a computed NaN over it shows.
UNWRITTEN = {2: 0x7FED, 4: 0x7FED7FED}


def uploaded(tensor, device):
    """Does not wait for the GPU. Where workers share one, each wait lasts for a turn of all the others."""
    return tensor.to(device, non_blocking=True)


def bits(tensor):
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.element_size()])


def whole_storage(tensor):
    """The bits of all the memory that a view was cut from."""
    return bits(tensor).as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def poisoned(shape, dtype, device, poison, views):
    """A tensor of (..., tokens, heads, dim)."""
    *outer, tokens, heads, dim = shape

    def full(*inner):
        return torch.full((*outer, *inner), poison, device=device).to(getattr(torch, dtype))

    match views:
        case "sliced" | "halves":  # as from a fused projection
            return full(tokens + 1, heads + 3, dim + 32)[..., 1:, 2:-1, 16:-16]
        case "heads_first" | "side_by_side":
            return full(heads, tokens, dim).transpose(-3, -2)
        case "misaligned":
            return full(tokens, heads, dim + 3)[..., 1:-2]
        case "spaced":
            return full(tokens, heads, 2 * dim)[..., ::2]
    return full(tokens, heads, dim)


def poisoned_keys_and_values(case, rows, device, views):
    def allocate(*shape, views):
        return poisoned(shape, case.key_dtype, device, case.poison, views)

    if case.values_are_keys:
        return (allocate(*rows, case.kv_heads, case.head_dim, views=views),) * 2
    if views == "halves":
        return allocate(rows[0], 2, *rows[1:], case.kv_heads, case.head_dim, views="contiguous").unbind(1)
    if views == "side_by_side":  # values first, as in MLA's cache
        both = allocate(*rows, case.kv_heads, case.value_dim + case.head_dim, views=views)
        return both[..., case.value_dim :], both[..., : case.value_dim]
    return tuple(allocate(*rows, case.kv_heads, dim, views=views) for dim in (case.head_dim, case.value_dim))


def unwritten(shape, dtype, device, views):
    tensor = poisoned(shape, dtype, device, 0.0, views)
    whole_storage(tensor).fill_(UNWRITTEN[tensor.element_size()])
    return tensor


def put(tensor, index, values):
    """Indexes the bits, since torch cannot index fp8 on every device."""
    bits(tensor)[index] = bits(values.to(tensor.dtype))


def take(tensor, index):
    return bits(tensor)[index].view(tensor.dtype)
