"""What cannot be emitted gets an error that names it, and the argument."""

import itertools
import json
import math
import random
import re
import sys
import time
import traceback

import pytest
import torch

from jitattn.core.errors import InputError
from jitattn.core.problem import Layout
from jitattn.hooks.codegen import captures
from jitattn.hooks.ir.graph import Hooks
from jitattn.hooks.trace.tracer import bind
from tests.hooks import programs


class Restless:
    count = itertools.count()

    @property
    def name(self):
        return str(next(self.count))


NAMES = {
    **{module.__name__: module for module in (torch, math, time, random, sys)},
    "table": torch.zeros(4, 4),
    "doubles": torch.zeros(4, dtype=torch.float64),
    "slopes": [1.0, 2.0],
    "array": torch.zeros(4).numpy(),
    "stream": iter([1]),
    "options": {},
    "restless": Restless(),
}


@pytest.mark.parametrize(
    ("statements", "message"),
    [
        ("return torch.cumsum(s, 0)", "uses cumsum, which kernels do not have"),
        ("return s.lgamma()", "uses lgamma"),
        ("return torch.rand_like(s)", "uses rand_like"),
        ("return s @ s", "uses matmul"),
        ("return torch.ops.aten.add(s, s)", "calls torch.ops.aten.add"),
        ("return torch.add(s, s, alpha=2)", "uses add in a form that kernels do not have"),
        ("return torch.max(s, 0)", "uses max for something other than a scalar"),
        ("return s if q > kv else -s", "gives a traced value to if"),
        ("return s + max(q, 0)", "torch.maximum"),
        ("return s + (0 < q < 5)", "a chain of comparisons"),
        ("return s + math.log(q)", "gives a traced value to math.log"),
        ("return s + float(q)", "as a Python number"),
        ("return s + slopes[h]", "indexes slopes, a list, with a traced value. Make it a tensor"),
        ("return s + array[h]", "indexes array, a ndarray"),
        ("return s + array", "has a ndarray where a scalar belongs"),
        ("return s + table[h]", "gives table to add with 1 of its 2 axes not indexed"),
        ("return s + table.grad[h, h]", "uses grad of a tensor"),
        ("return s + table[h].view(-1)[h]", "uses view on a traced value"),
        ("return s + table.to('cpu')[h, h]", "gives table to to with 2 of its 2 axes not indexed"),
        ("return s + table[h][..., h]", "indexes table with Ellipsis"),
        ("return s + table[h, :][h]", "indexes table with slice"),
        ("return s + table[h, s]", "indexes table with torch.float32"),
        ("return s + table[h, q > 1]", "indexes table with torch.bool"),
        ("return s + table[h, h, h]", "gives 3 indices to table"),
        ("return s[0]", "indexes a scalar"),
        ("return s + table[0, 0].item()", "uses item, which would wait"),
        ("return s + doubles[h]", "reads doubles, which is torch.float64"),
        ("return s.double()", "computes in torch.float64"),
        ("return s + torch.tensor([1, 2])[h]", "makes a tensor of several elements"),
        ("return s + torch.as_tensor(q, dtype=s.dtype)", "gives a traced value to as_tensor"),
        ("return torch.full((), table[h, h])", "gives a traced value to full"),
        ("return torch.nn.functional.softplus(s, s)", "gives a traced value to softplus as a parameter"),
        ("return ~s", "uses invert in a way that torch refuses"),
        ("return s.half() // 3", "uses floordiv on torch.float16"),
        ("return s + (q < sys.maxsize)", f"gives {sys.maxsize} to lt, which computes in torch.int32"),
        ("return s + (kv >= q - sys.maxsize)", f"gives {sys.maxsize} to sub, which computes in torch.int32"),
        ("return s + q * 2654435761 % 7", "gives 2654435761 to mul"),
        ("return s + (q & 0xFFFFFFFF)", "gives 4294967295 to and"),
        ("return s + time.time()", "calls time.time"),
        ("return s + random.random()", "calls random.random"),
        ("return s if options == {} else -s", "combines options with a dict that it has made"),
        ("return s + sum(stream)", "iterates over stream"),
        ("return s + len(restless.name)", "differs each time it is read"),
        ("return s if s.device == 'cpu' else -s", "depends on the device"),
        ("return s if s.device.type == 'cuda' else -s", "depends on the device"),
        ("slopes.append(1); return s", "calls slopes.append"),
        ("slopes[0] = 1; return s", "changes slopes"),
        ("global count; count = 1; return s", "changes count"),
        ("table[h, h] = s; return s", "assigns to an element"),
        ("x = table[0, 0]; x += 1; return s", "changes table in place"),
        ("return s.mul_(2)", "uses mul_, which works in place. Use mul"),
        ("q /= 2; return s", "puts torch.float32 into torch.int32"),
        ("pass", "returns None, but must return the new score"),
    ],
)
def test_score_mod(statements, message):
    exec(f"def hook(s, b, h, q, kv): {statements}", namespace := dict(NAMES))
    with pytest.raises(TypeError, match=f"^score_mod .*{re.escape(message)}"):
        bind(namespace["hook"], ())
    assert (NAMES["slopes"], NAMES["table"].any()) == ([1.0, 2.0], False)


@pytest.mark.parametrize(
    ("mask_mod", "message"),
    [
        (lambda b, h, q, kv: q.sort(), "uses sort"),
        (lambda b, h, q, kv: q - kv, "returns torch.int32, but must return a bool"),
        (lambda b, h, q, kv: q > kv and h > 0, "Use torch.where, &, |"),
        (
            lambda score, b, h, q, kv: score,
            "takes (score, b, h, q, kv), but must be a function of (b, h, q_idx, kv_idx)",
        ),
        (torch.ones(4, 4), "has type Tensor, but must be a function"),
    ],
)
def test_mask_mod(mask_mod, message):
    with pytest.raises(TypeError, match=f"^mask_mod .*{re.escape(message)}"):
        bind(lambda score, *_: score, (lambda *_: True, mask_mod))


def test_a_refusal_points_to_the_hooks_line_and_passes_its_handlers():
    def hook(score, b, h, q_idx, kv_idx):
        try:
            return score.lgamma()
        except Exception:
            return score

    with pytest.raises(TypeError, match="lgamma") as raised:
        bind(hook, ())
    assert "return score.lgamma()" in "".join(traceback.format_exception(raised.value))


def test_the_hooks_own_error_stays_as_it_is():
    def hook(score, b, h, q_idx, kv_idx):
        return score / sizes["width"]

    sizes = {"width": 1}
    bind(hook, ())
    sizes.clear()
    with pytest.raises(KeyError, match=r"(?s)width.*while score_mod was traced"):
        bind(hook, ())


def test_a_number_that_outgrows_its_dtype_later_is_refused_then():
    def window(size):
        return lambda b, h, q_idx, kv_idx: q_idx - kv_idx < size

    assert bind(None, (window(2**31 - 1),)).numbers == (2**31 - 1,)
    with pytest.raises(TypeError, match=r"mask_mod gives 2147483648 to lt.*\.long\(\)"):
        bind(None, (window(2**31),))


def test_an_exponent_that_turns_negative_later_is_refused_then():
    def decay(power):
        return lambda score, b, h, q_idx, kv_idx: score * (kv_idx + 1) ** power

    assert bind(decay(2), ()).numbers == (2,)
    with pytest.raises(TypeError, match=r"score_mod raises an integer to the power of -2.*\.float\(\)"):
        bind(decay(-2), ())


def test_limits():
    tables = [torch.zeros(4) for _ in range(17)]
    with pytest.raises(ValueError, match="score_mod is too large for a kernel: it has 17 tensors, and the limit is 16"):
        bind(lambda s, b, h, q, kv: sum(table[h] for table in tables), ())

    hooks = bind(lambda s, b, h, q, kv: NAMES["table"][h, kv], ()).hooks
    assert captures.values(hooks, [Layout((64, 9), (2**33, 1), "float32")], ())["captured0_stride0"] == 2**35
    with pytest.raises(ValueError, match=r"axis 1 .* cannot reach its end"):
        captures.values(hooks, [Layout((1, 2**31), (0, 1), "float32")], ())
    with pytest.raises(ValueError, match=r"axis 1 .* stride of 2147483648 bytes"):
        captures.values(hooks, [Layout((2, 2), (1, 2**29), "float32")], ())


def test_a_damaged_graph_is_refused_or_is_another_sound_one():
    """Nothing but known words and numbers can reach generated source."""
    from jitattn.hooks.codegen import cuda as cuda_hooks
    from jitattn.hooks.codegen import triton as triton_hooks

    chance, refused = random.Random(0), 0
    strays = [None, True, -1, 0, 1, 2, 10**30, 1.5, "x); stray(", "1.0); stray(", "nan", "int64", "add", [], {}, [[0]]]
    for seed in range(0, 40, 2):
        text = bind(programs.random_hook(seed), ()).hooks.to_json()
        assert Hooks.from_json(text).to_json() == text
        for _ in range(50):
            holder = document = json.loads(text)
            key = chance.choice([*document, "nodes", "nodes", "nodes"])
            while isinstance(holder[key], list) and holder[key] and chance.random() < 0.9:
                holder, key = holder[key], chance.randrange(len(holder[key]))
            holder[key] = chance.choice(strays)
            try:
                hooks = Hooks.from_json(json.dumps(document))
            except InputError:
                refused += 1
                continue
            assert "stray" not in cuda_hooks.source(hooks)
            compile(triton_hooks.source(hooks), "hooks", "exec")
    assert 800 < refused < 1000
