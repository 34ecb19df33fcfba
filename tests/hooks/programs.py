"""Hooks for the emitters' tests: every operation on the edge values of every dtype, and seeded random ones."""

import random

import torch
from torch.nn import functional

from jitattn.hooks.ir.operations import CARRIERS

DTYPES = [getattr(torch, name) for name in CARRIERS]

# Their results are the same to the last bit everywhere.
EXACT = [
    *(f"a {sign} b" for sign in ("+", "-", "*", "/", "//", "%", "&", "|", "^", "<<", ">>")),
    *(f"a {sign} b" for sign in ("<", "<=", ">", ">=", "==", "!=")),
    *("-a", "~a", "abs(a)", "a // 8", "a % 8", "a // -3", "a % -3", "a // 7", "100 // b", "100 % b", "3 - a", "a ** 2"),
    *("a.fmod(b)", "a.div(b, rounding_mode='trunc')", "torch.div(a, b, rounding_mode='floor')", "a * 0.5", "a > 0.5"),
    *("torch.minimum(a, b)", "torch.max(a, b)", "a.clamp(1, 7)", "a.clamp(max=b)", "a.relu()", "a.sign()"),
    *("a.floor()", "a.ceil()", "a.trunc()", "a.round()", "a.frac()", "a.isnan()", "a.isinf()", "a.isfinite()"),
    *("a.bool()", "a.half()", "a.bfloat16()", "a.logical_not()", "torch.logical_xor(a, b)", "a.logical_and(b)"),
    *("torch.where(a < b, a, 3)", "a.where(a < b, b)", "a.masked_fill(b > 1, 2)", "torch.full_like(a, 3)"),
]
EXACT_FOR_INTEGERS = ["a ** b", "2 ** a", "a.byte()", "a.char()", "a.short()", "a.int()", "a.long()"]
APPROXIMATE = [
    *(f"a.{name}()" for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "erf", "tanh")),
    *(f"a.{name}()" for name in ("sqrt", "rsqrt", "reciprocal", "sigmoid")),
    *(f"functional.{name}(a)" for name in ("silu", "softplus", "logsigmoid", "gelu", "leaky_relu")),
    *("functional.gelu(a, approximate='tanh')", "a ** b", "2 ** a", "a ** 0.5", "a ** -0.5", "a ** 3", "1.5 ** a"),
]


def edge_values(dtype):
    if dtype == torch.bool:
        return torch.arange(16) % 2 == 1
    if dtype.is_floating_point:
        finite = [0.0, -0.0, 0.1, 0.5, 1, -1, 1.5, -2.5, 3, -7, 0.9, 257, 6e4]
        return torch.tensor([*finite, torch.inf, -torch.inf, torch.nan]).to(dtype)
    least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return torch.tensor([0, 1, -1, 2, -2, 3, -7, 8, 31, 32, 63, 64, least, least + 1, most - 1, most]).to(dtype)


def digest(value):
    """A float that changes with any bit of an integer."""
    if value.dtype == torch.int64:
        value = value.int() ^ (value >> 32).int() * 5
    if value.dtype == torch.int32:
        value = (value & 0xFFFFF) ^ (value >> 20) * 3
    return value.float()


def _defined(text, **names):
    namespace = {"torch": torch, "functional": functional, "digest": digest, **names}
    exec(text, namespace)
    namespace["hook"].__doc__ = text
    return namespace["hook"]


def accepted(expressions, first, second):
    """Those that torch can compute for these dtypes, but for those that tracing refuses."""
    names = {
        "torch": torch,
        "functional": functional,
        "a": torch.ones((), dtype=first),
        "b": torch.ones((), dtype=second),
    }
    is_narrow = {first, second} & {torch.float16, torch.bfloat16}
    for expression in expressions:
        if first == torch.uint8 and "-3" in expression:
            continue
        if is_narrow and ("//" in expression or "rounding_mode" in expression):
            continue
        try:
            eval(expression, names)
        except (RuntimeError, TypeError):
            continue
        yield expression


def by_head(expressions, first, second):
    """A score_mod whose head picks the expression, and whose query and key pick its operands."""
    lines = ["def hook(score, _, h, q_idx, kv_idx):", "a, b = first[q_idx], second[kv_idx]"]
    lines += [f"score = torch.where(h == {head}, digest({each}), score)" for head, each in enumerate(expressions)]
    return _defined("\n    ".join([*lines, "return score"]), first=edge_values(first), second=edge_values(second))


# For each kind of result, its forms. {i} is an integer, {f} a float and {c} a condition.
_FORMS = {
    "i": [
        *(f"{{i}} {sign} {{i}}" for sign in ("+", "-", "-", "*", "//", "%", "&", "^")),
        *("{i} + {n}", "{n} - {i}", "{i} // {n}", "{i} % {n}", "{i} >> 1", "{i} & 7", "-{i}", "abs({i})", "{i}.long()"),
        *("{i}.clamp(0, {n})", "torch.minimum({i}, {i})", "torch.where({c}, {i}, {i})", "{c}.int()", "{i} * 2**29"),
        *("ints[{i}]", "longs[{i}, {i}]", "bytes_[{i}] + {i}", "{f}.where({c} & (h < 0), 2.5).int()"),
    ],
    "f": [
        *(
            "{f} + {f}",
            "{f} - {i}",
            "{f} * scale",
            "{i} / {n}",
            "torch.maximum({f}, {f})",
            "{f}.floor()",
            "{f} * zero_d",
        ),
        *("floats[{i}]", "floats[{i}]", "columns[{i}, {i}]", "halves[h][{i}].float()", "torch.where({c}, {f}, {f})"),
        "{f}.masked_fill({c}, -1.0)",
    ],
    "c": [
        *("{i} < {i}", "{i} >= {n}", "{i} == {i}", "{f} > {f}", "flags[{i}]", "~{c}", "{c} ^ {c}"),
        *("{c} & {c}", "{c} & {c}", "{c} | {c}", "{c} | {c}"),
    ],
}


def random_tensors(generator):
    def numbers(*shape):
        return torch.randint(-12, 20, shape, generator=generator)

    return {
        "ints": numbers(20).int(),
        "longs": numbers(9, 40)[:, ::2],
        "bytes_": numbers(20).byte(),
        "flags": numbers(24) > 3,
        "floats": numbers(36)[3:] / 4,
        "columns": (numbers(20, 12) / 4).T,
        "halves": (numbers(2, 14) / 4).bfloat16(),
        "zero_d": numbers() / 2,
    }


def random_hook(seed):
    """A score_mod for an even seed, and a mask_mod for an odd one. Many of its reads are outside their tensors."""
    choose = random.Random(seed).choice
    made = {
        "i": ["b", "h", "q_idx", "kv_idx", "kv_idx"],
        "f": ["floats[b]" if seed % 2 else "score"],
        "c": ["flags[h]"],
    }

    class Operands(dict):
        def __missing__(self, kind):
            return choose(["3", "5", "window", "-window"]) if kind == "n" else choose(made[kind][-4:])

    lines = [f"def hook({'' if seed % 2 else 'score, '}b, h, q_idx, kv_idx):"]
    for number, kind in enumerate([*"ii", *(choose("iiifc") for _ in range(9)), *("fc" if seed % 2 else "cf")]):
        lines.append(f"x{number} = {choose(_FORMS[kind]).format_map(Operands())}")
        made[kind].append(f"x{number}")
    i, f, c = (made[kind][-1] for kind in "ifc")
    lines.append(f"return {c} {choose('&|^')} ({i} > 2)" if seed % 2 else f"return torch.where({c}, {f}, digest({i}))")
    tensors = random_tensors(torch.Generator().manual_seed(seed))
    return _defined("\n    ".join(lines), **tensors, window=choose([0, 4, 7]), scale=0.5)


def random_lookup(seed):
    """A score_mod whose index is made of the operations that the check of a run of keys can see through."""
    choose = random.Random(seed).choice
    forms = [
        "x + {}",
        "{} - x",
        "x - q_idx",
        "q_idx - x",
        "-x",
        "abs(x)",
        "x.clamp(min={})",
        "x.clamp(max={})",
        "x >> 1",
    ]
    forms += ["x // {}", "x & {}", "x.long()", "torch.where(x > 2, x, kv_idx)", "torch.minimum(x, kv_idx)"]
    forms += ["x + score.int()", "score.int().clamp(0, {})"]
    lines = ["def hook(score, b, h, q_idx, kv_idx):", "x = kv_idx"]
    lines += [f"x = {choose(forms).format(f'numbers[{at}]')}" for at in range(choose([1, 2, 3, 4]))]
    lines.append(f"return score + {choose(['floats[x]', 'halves[h, x]', 'longs[b, x]', 'columns[x, h]'])}")
    return _defined("\n    ".join(lines), **random_tensors(torch.Generator().manual_seed(seed)), numbers=[3, 5, 2, 7])
