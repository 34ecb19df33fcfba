"""What a hook captures is read anew at each call, wherever it lies. A result is never stale."""

import dataclasses
import enum
import functools
import gc
import math
import operator
import sys
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import and_masks, noop_mask, or_masks

from jitattn.hooks.trace import tracer
from jitattn.hooks.trace.tracer import bind
from tests.hooks.probes import Grid, by_run, by_scalars, by_triton

GRID = Grid(queries=4, keys=4)
GLOBAL_TABLE = GLOBAL_NUMBER = None


@pytest.fixture
def traces(monkeypatch):
    """One entry for each time that hooks are traced."""
    made, trace = [], tracer._trace
    monkeypatch.setattr(tracer, "_traces", {})
    monkeypatch.setattr(tracer, "_trace", lambda *given, **named: (trace(*given, **named), made.append(1))[0])
    return made


def biased(score, b, h, q_idx, kv_idx, table, number):
    return score * number + table[h, kv_idx]


def in_a_closure(table, number):
    return lambda *pair: biased(*pair, table, number)


def in_globals(table, number):
    globals().update(GLOBAL_TABLE=table, GLOBAL_NUMBER=number)
    return lambda *pair: biased(*pair, GLOBAL_TABLE, GLOBAL_NUMBER)


def in_a_module(table, number):
    globals().update(GLOBAL_TABLE=table, GLOBAL_NUMBER=number)

    def hook(*pair):
        from tests.hooks.test_captures import GLOBAL_TABLE

        return biased(*pair, GLOBAL_TABLE, sys.modules[__name__].GLOBAL_NUMBER)

    return hook


def in_defaults(table, number):
    return lambda s, b, h, q, kv, table=table, *, number=number: biased(s, b, h, q, kv, table, number)


def in_a_partial(table, number):
    return functools.partial(lambda table, *pair, number: biased(*pair, table, number), table, number=number)


def in_containers(table, number):
    nested = {"layers": [(None, table)], "options": {"number": number}}
    return lambda *pair: biased(*pair, nested["layers"][-1][1], **nested.get("options"))


@dataclasses.dataclass
class Bias:
    table: torch.Tensor
    half: float

    @property
    def number(self):
        return self.half * 2

    def __call__(self, *pair):
        return biased(*pair, self.table, self.number)


class DerivedBias(Bias):
    def method(self, *pair):
        return super().__call__(*pair)


class BiasModule(torch.nn.Module):
    def __init__(self, table, number):
        super().__init__()
        self.embedding = torch.nn.Embedding.from_pretrained(table.T)
        self.activation, self.number = torch.nn.Identity(), number

    def forward(self, score, b, h, q_idx, kv_idx):
        return self.activation(score) * self.number + self.embedding(kv_idx)[h]


def in_a_class(table, number):
    Bias.shared = table, number
    return lambda *pair: biased(*pair, *Bias.shared)


def computed_on_the_host(table, number):
    square, sizes = number * number, [3, 9]
    return lambda *pair: biased(
        *pair, table, math.sqrt(square) * float(max(sizes) // 9) + table.shape[1] - len(table[0])
    )


PLACES = {
    **{each.__name__: each for each in (in_a_closure, in_globals, in_a_module, in_defaults, in_a_partial, in_a_class)},
    **{each.__name__: each for each in (in_containers, BiasModule, computed_on_the_host)},
    "callable object": lambda table, number: Bias(table, number / 2),
    "bound method": lambda table, number: DerivedBias(table, number / 2).method,
    "a view": lambda table, number: lambda *pair: biased(*pair, table.view(-1, table.shape[1]).detach(), number),
    "numpy scalar": lambda table, number: in_a_closure(table, np.float32(number)),
}


@pytest.mark.parametrize("place", PLACES)
def test_new_values_are_read_without_a_new_trace(traces, place):
    bounds = []
    for keys, number in ((4, 0.5), (7, 3.0)):
        table = torch.randn(2, keys)
        bounds.append(bound := bind(PLACES[place](table, number), ()))
        assert [tensor.data_ptr() for tensor in bound.tensors] == [table.data_ptr()]
        assert bound.numbers == (number,)
        assert type(bound.numbers[0]) is float
        torch.testing.assert_close(by_run(bound, GRID), GRID.scores() * number + table[:, None, :4])
    assert len(traces) == 1
    assert bounds[0].hooks is bounds[1].hooks
    assert bounds[0].number == bounds[1].number


def test_threads_share_traces_but_no_values(traces):
    def served(number):
        table = torch.zeros(2, 4, dtype=(torch.float32, torch.float16)[number % 2])
        with torch.inference_mode(number % 3 == 0):
            bound = bind(in_containers(table, number), ())
        return bound.tensors[0] is table, bound.numbers, bound.hooks.tensors[0][0]

    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(served, range(200)))
    assert found == [(True, (number,), ("float32", "float16")[number % 2]) for number in range(200)]


class Mode(enum.Enum):
    ADD, SUBTRACT = 1, 2


def maybe(state):
    try:
        return state.value
    except AttributeError:
        return 5


ONE, OTHER = torch.tensor(2.0), torch.tensor(3.0)

# An expression of the score `s` and of the changing `x`, and the values that `x` takes in turn.
STEERING = {
    "s + 1 if x else s - 1": [True, False, 0, 2.5, [], [0]],
    "s + 1 if x > 4 else s * x": [5, 3, 6, 2],
    "s + 1 if x is True else s": [True, False, 1],
    "s if x is None else s + x": [None, 3, ONE, 2.5, None],
    "s + 1 if x is Mode.ADD else s - 1": [Mode.ADD, Mode.SUBTRACT],
    "s + 1 if x == Mode.ADD else s - 1": [Mode.ADD, Mode.SUBTRACT],
    "s + x if x is ONE else s - x": [OTHER, ONE, OTHER],
    "s + 1 if x == 'add' else s": ["add", "other", 7],
    "s + 1 if isinstance(x, int) else s": [1, 1.0, ONE],
    "s + 1 if torch.is_tensor(x) else s": [ONE, 1.0],
    "s + 1 if x.__class__.__name__ == 'list' else s": [[], (), []],
    "s + 1 if x.__class__ is Mode else s": [Mode.ADD, 1],
    "s + 1 if 'key' in x else s": [{"key": 1}, {}],
    "s + sum(i * s for i in range(x))": [1, 3],
    "s * sum(x)": [[1, 2], [3, 4], [1, 2, 3]],
    "s * sum(weight for _, weight in x.items())": [{"a": 1}, {"a": 2, "b": 4}],
    "s * {1: 2.0, 2: 5.0}[x]": [1, 2],
    "s * (4, 5, 6)[x]": [0, -1],
    "s * len(f'{x}')": [1, 100],
    "x(s)": [torch.tanh, torch.abs, lambda s: s * 2, lambda s: s * 3, operator.neg],
    "s * x(2.0)": [math.log, math.exp, np.sqrt, abs],
    "s.to(x)": [torch.float32, torch.bfloat16],
    "s + x[1] // 2": [torch.tensor([1, 5]), torch.tensor([1.0, 5.5]), [1, 7]],
    "s + (x[1] if x.ndim == 1 else x[1, 0])": [torch.tensor([1, 5]), torch.tensor([[1], [7]])],
    "s + (1 if x.shape[0] > 1 else x[0])": [torch.tensor([4, 5]), torch.tensor([9])],
    "s * maybe(x)": [types.SimpleNamespace(), types.SimpleNamespace(value=2), types.SimpleNamespace()],
    "s * getattr(x, 'value', 5)": [types.SimpleNamespace(), types.SimpleNamespace(value=2)],
}


@pytest.mark.parametrize("expression", STEERING)
def test_a_value_that_steers_python_is_never_stale(traces, expression):
    namespace = {"torch": torch, "Mode": Mode, "ONE": ONE, "maybe": maybe}
    hook = eval(f"lambda s, b, h, q_idx, kv_idx: {expression}", namespace)
    for namespace["x"] in STEERING[expression]:
        torch.testing.assert_close(by_triton(bind(hook, ()), GRID), by_scalars(hook, GRID))
    before = len(traces)
    for namespace["x"] in STEERING[expression]:
        bind(hook, ())
    assert len(traces) == before


def test_a_builtin_that_is_shadowed_later_is_noticed():
    hook = eval("lambda s, b, h, q_idx, kv_idx: abs(s)", namespace := {})
    before = bind(hook, ())
    namespace["abs"] = torch.exp
    assert bind(hook, ()).hooks != before.hooks


def test_the_default_dtype_is_part_of_a_trace():
    def hook(score, b, h, q_idx, kv_idx):
        return score + kv_idx * 0.1

    before = bind(hook, ())
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert bind(hook, ()).hooks.reads("as_bfloat16")
    finally:
        torch.set_default_dtype(torch.float32)
    assert bind(hook, ()).hooks == before.hooks


def test_flex_attentions_combinators(traces):
    def mask(document, prefix):
        def causal(b, h, q_idx, kv_idx):
            return q_idx >= kv_idx

        within = and_masks(causal, noop_mask, lambda b, h, q_idx, kv_idx: document[q_idx] == document[kv_idx])
        return or_masks(within, lambda b, h, q_idx, kv_idx: kv_idx < prefix)

    for document, prefix, row in (([0, 0, 1, 1], 1, [1, 0, 1, 1]), ([0, 1, 1, 1], 0, [0, 1, 1, 1])):
        bound = bind(None, (mask(torch.tensor(document), prefix),))
        assert by_triton(bound, GRID)[0, 3].isfinite().tolist() == row
        assert by_run(bound, GRID)[0, 3].isfinite().tolist() == row
    assert len(traces) == 1
    assert not bound.hooks.reads("b")  # `b.new_ones` only borrows its device


def test_the_graph_holds_no_accident_of_a_call():
    """Not whether two tensors are one, whether a number is whole, nor the order of statements."""

    def graph(first, second, number):
        return bind(lambda s, b, h, q, kv: s * number + (first[q] - second[kv]), ()).hooks

    def reordered(s, b, h, q, kv):
        unused, last = table[h].exp(), other[kv]  # noqa: F841
        return s * scale + (table[q] - last)

    table, other, scale = torch.zeros(4), torch.nn.Parameter(torch.zeros(9)), 2.5
    assert graph(table, table, 1) == graph(table, other, 0.5) == bind(reordered, ()).hooks


def test_a_trace_keeps_no_tensor_alive():
    table = torch.zeros(2, 4)
    bind(BiasModule(table, 1.0), ())
    bind(in_containers(table, 1.0), ())
    bind(in_a_partial(table, 1.0), ())
    watched = weakref.ref(table)
    del table
    gc.collect()
    assert watched() is None


def test_tensors_are_named_as_the_hook_knows_them():
    assert bind(DerivedBias(torch.zeros(2, 4), 1.0).method, ()).names == ("self.table",)
    assert bind(in_containers(torch.zeros(2, 4), 1.0), ()).names == ("nested['layers'][-1][1]",)
    assert bind(functools.partial(biased, table=torch.zeros(2, 4), number=1), ()).names == ("table",)
