"""The two small products around a server's MLA decode: of its queries into the latent, and of its results out of it."""

from torch import Tensor

from jitattn.core.options import Op
from jitattn.core.problem import Arguments, Call, Layout, Problem
from jitattn.core.variant import Variant
from jitattn.dispatch import describe
from jitattn.dispatch.lookup import run_described


def project(x: Tensor, weights: Tensor, out: Tensor) -> Tensor:
    """Multiplies (tokens, heads, inputs) by (heads, inputs, outputs), into `out`.

    The weights are read while earlier kernels still run, so they must be a model's, which no step writes.
    """
    if out.numel():
        run_described({"x": x, "weights": weights, "out": out}, _describe)
    return out


def _describe(call: Call) -> describe.Description:
    x, (heads, inputs, outputs) = call["x"], call["weights"].shape
    shapes = {"x": (len(x), heads, inputs), "weights": (heads, inputs, outputs), "out": (len(x), heads, outputs)}
    for name, tensor in call.items():
        if (tensor.shape, tensor.dtype, tensor.device) != (shapes[name], x.dtype, x.device):
            raise ValueError(
                f"{name} is {tensor.dtype} of {tuple(tensor.shape)} on {tensor.device}, "
                f"but must be {x.dtype} of {shapes[name]} on {x.device}."
            )
    layouts = {name: Layout.of(tensor) for name, tensor in call.items()}
    dtype = layouts["x"].dtype
    problem = Problem(
        op=Op.PROJECT,
        variant=Variant(dtype, dtype, inputs, outputs, qv=True),
        device=describe.device_of(x.device),
        layouts=Arguments(**layouts),
        batch=len(x),
        is_aligned=not any(each.data_ptr() % 16 for each in call.values()),
    )
    return describe.Description(problem, x.device, differentiable=(), makers=[], renamed={})
