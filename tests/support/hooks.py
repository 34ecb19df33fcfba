"""The hooks and block masks that a case can name. They broadcast, so the reference calls them on whole matrices."""

import functools

import torch

import jitattn


def _drawn(case, device, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(case.seed)).to(device)


def _longest(case):
    return max(case.capacity, *(max(lengths) for lengths in case.lengths))


def _relative(case, device):
    table = 2 * _drawn(case, device, case.heads, 41)
    return lambda score, b, h, q_idx, kv_idx: score + table[h, (q_idx - kv_idx).clamp(-20, 20) + 20]


def _linear(case, device):
    gains, slopes = 1 + _drawn(case, device, len(case.lengths)) / 4, _drawn(case, device, case.heads) / 8
    return lambda score, b, h, q_idx, kv_idx: score * gains[b] + slopes[h] * (kv_idx - q_idx)


def _full_bias(case, device):
    """No larger than it must be, so a tile's padding lies outside it."""
    bias = _drawn(case, device, len(case.lengths), case.heads, _longest(case), _longest(case)).half()
    return lambda score, b, h, q_idx, kv_idx: score + bias[b, h, q_idx, kv_idx]


def _sigmoid(case, device):
    return lambda score, b, h, q_idx, kv_idx: torch.sigmoid(score - 3)


def _sunk(case, device):
    """Hides keys as many models do, with a large finite number. A row's first blocks hold nothing else."""
    return lambda score, b, h, q_idx, kv_idx: torch.where(q_idx - kv_idx < 9, score, -1e20)


def _buried(case, device):
    """A bias that swallows every score of some rows, and some scores of the others."""
    return lambda score, b, h, q_idx, kv_idx: score + torch.where((q_idx % 5 == 1) | (kv_idx % 7 == 3), -1e20, 0.0)


def _documents(case, device):
    document = (_drawn(case, device, len(case.lengths), _longest(case)) > 2).cumsum(1).int()
    return lambda b, h, q_idx, kv_idx: document[b, q_idx] == document[b, kv_idx]


def _prefix(case, device):
    prefix = torch.tensor([keys // 3 for _, keys in case.lengths], device=device)
    return lambda b, h, q_idx, kv_idx: (kv_idx < prefix[b]) | (kv_idx <= q_idx)


def _stripes(case, device):
    """Differs between heads, and leaves some rows no key."""
    return lambda b, h, q_idx, kv_idx: ((kv_idx // 40 + h) % 3 == 0) & (q_idx % 7 != 2)


SCORE_MODS = {
    "relative": _relative,
    "linear": _linear,
    "full_bias": _full_bias,
    "sigmoid": _sigmoid,
    "sunk": _sunk,
    "buried": _buried,
}
MASK_MODS = {"documents": _documents, "prefix": _prefix, "stripes": _stripes}


def kept_blocks(case, device):
    """(requests or 1, heads or 1, rows, columns), of which about a quarter are true."""
    leading = {"shared": (1, 1), "per_request": (len(case.lengths), 1), "per_head": (1, case.heads)}[case.blocks]
    return _drawn(case, device, *leading, *(-(-_longest(case) // size) for size in case.block_size)) > 0.67


@functools.lru_cache(maxsize=4)
def functions(case, device):
    """The score_mod and the mask_mod, each of which may be None."""
    named = ((SCORE_MODS, case.score_mod), (MASK_MODS, case.mask_mod))
    return tuple(makers[name](case, device) if name else None for makers, name in named)


def arguments(case, device):
    score_mod, mask_mod = functions(case, torch.empty(0, device=device).device)
    given = {"score_mod": score_mod, "mask_mod": mask_mod, "softmax": None if case.softmax else False}
    length = _longest(case)
    if case.blocks == "of_mask_mod":
        sizes = len(case.lengths), case.heads, length, length
        given["block_mask"] = jitattn.create_block_mask(given.pop("mask_mod"), *sizes, device, case.block_size)
    elif case.blocks:
        given["block_mask"] = jitattn.BlockMask.from_blocks(kept_blocks(case, device), case.block_size, (length,) * 2)
    return {name: value for name, value in given.items() if value is not None}
