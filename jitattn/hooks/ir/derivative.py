"""The derivative of a score_mod by its score, as a graph of the same operations."""

import functools
import math
from collections.abc import Callable

from jitattn.hooks.ir import analysis
from jitattn.hooks.ir.builder import Builder, Value
from jitattn.hooks.ir.graph import Hooks, constant

_LARGEST = 3.4028234663852886e38


def _finite(power: Value) -> Value:
    """Where a sigmoid's exponential overflows, the gradient that reaches it is 0, and must stay so."""
    return power.apply("min", _LARGEST)


def _step(above: Value, below: Value) -> Value:
    """As for torch.maximum, equal operands get half each."""
    return (above > below).select(above.like(1), (above < below).select(above.like(0), 0.5))


def _by_base(result: Value, base: Value, exponent: Value) -> Value:
    return exponent.apply("eq", 0).select(base.like(0), exponent * base.apply("pow", exponent - 1))


def _by_exponent(result: Value, base: Value, exponent: Value) -> Value:
    return base.apply("eq", 0).select(base.like(0), _finite(result) * base.apply("log"))


# For each operand, the partial derivative in terms of the result and the operands. Other operations are flat.
PARTIALS: dict[str, tuple[Callable[..., Value | float], ...]] = {
    "add": (lambda *_: 1, lambda *_: 1),
    "sub": (lambda *_: 1, lambda *_: -1),
    "mul": (lambda y, a, b: b, lambda y, a, b: a),
    "div": (lambda y, a, b: 1 / b, lambda y, a, b: -y / b),
    "neg": (lambda *_: -1,),
    "abs": (lambda y, x: (x > 0).cast("float32") - (x < 0).cast("float32"),),
    "min": (lambda y, a, b: _step(b, a), lambda y, a, b: _step(a, b)),
    "max": (lambda y, a, b: _step(a, b), lambda y, a, b: _step(b, a)),
    "fmod": (lambda *_: 1, lambda y, a, b: -(a / b).apply("trunc")),
    "pow": (_by_base, _by_exponent),
    "exp": (lambda y, x: _finite(y),),
    "exp2": (lambda y, x: _finite(y) * math.log(2),),
    "expm1": (lambda y, x: _finite(y) + 1,),
    "log": (lambda y, x: 1 / x,),
    "log2": (lambda y, x: 1 / math.log(2) / x,),
    "log10": (lambda y, x: 1 / math.log(10) / x,),
    "log1p": (lambda y, x: 1 / (x + 1),),
    "sin": (lambda y, x: x.apply("cos"),),
    "cos": (lambda y, x: -x.apply("sin"),),
    "erf": (lambda y, x: (-(x * x)).apply("exp") * (2 / math.sqrt(math.pi)),),
    "tanh": (lambda y, x: y.like(1) - y * y,),
    "sqrt": (lambda y, x: 0.5 / y,),
    "as_float16": (lambda *_: 1,),
    "as_bfloat16": (lambda *_: 1,),
}


def _product(a: Value, b: Value) -> Value:
    return b if a.known == 1 else a if b.known == 1 else a * b


@functools.cache
def derivative(hooks: Hooks) -> Hooks | None:
    """A graph with the same captures, whose score is the derivative. None if that is 1, as for any bias.

    It is accumulated from the result backwards, as autograd does. A ValueError says that it has too many nodes.
    """
    if hooks.score is None:
        return None
    builder = Builder(hooks.nodes)
    follows_score = analysis.depending_on(hooks, "score")
    one, zero = (builder.add(constant(number, "float32")) for number in (1, 0))
    gradients, total = {hooks.score: one}, zero
    for index in reversed(range(len(hooks.nodes))):
        if (gradient := gradients.get(index)) is None:
            continue
        name, _, sources, _ = hooks.nodes[index]
        result, *operands = (Value(builder, each) for each in (index, *sources))
        if name == "score":
            total = gradient if total is zero else total + gradient
        for place, source in enumerate(sources):
            if source not in follows_score or operands[place].type != "float32":
                continue
            if name == "where":
                share = operands[0].select(*((gradient, zero) if place == 1 else (zero, gradient)))
            elif name in PARTIALS:
                share = _product(gradient, result.like(PARTIALS[name][place](result, *operands)))
            else:
                continue
            gradients[source] = gradients[source] + share if source in gradients else share
    if total.known == 1:
        return None
    return Hooks(hooks.tensors, hooks.numbers, tuple(builder.nodes), total.index, None)
