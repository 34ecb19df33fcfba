"""`check(Case(...), "cuda")` makes one call on hostile inputs and verifies all that it returned and wrote."""

from bisect import bisect_right
from itertools import accumulate, compress

import torch

from tests.support.bounds import expected, rotated_key_bound
from tests.support.call import prepare
from tests.support.memory import bits, take, whole_storage
from tests.support.reference import rotated


def check(case, device):
    """Returns the rows of out and lse that count."""
    call = prepare(case, device)
    before = {name: whole_storage(tensor).clone() for name, tensor in call.tensors.items()}
    result = call.run()
    verify(call, result)
    _verify_nothing_else_changed(call, before)
    return call.rows_of(result)


def verify(call, result):
    """For a call that the test made itself: in a graph, on a stream, or with other arguments."""
    _verify_form(call, result)
    if call.case.appended:
        _verify_appended(call)
    verify_rows(call, *call.rows_of(result))


def verify_rows(call, out, lse):
    want, lengths = expected(call.case, call.requests), [len(request.q) for request in call.requests]
    out, empty = out.float(), want.lse == -torch.inf
    comparisons = {
        "out": (out, want.out, want.max_error),
        "out of a row with no key": (out * empty[..., None], torch.zeros_like(want.out), 0),
    }
    if lse is not None:
        comparisons["lse"] = lse, want.lse, (want.lse_tolerance * (1 + want.lse.abs())).masked_fill(empty, 0)
    within(call, comparisons, lengths)
    if out.numel() and want.mean_error < torch.inf:
        mean = (out - want.out).abs().mean().item()
        assert mean <= want.mean_error, f"out: mean error {mean:.3g} against a bound of {want.mean_error:.3g}"


def assert_same_bits(call, rows, other_rows):
    """Compares two results of `call.rows_of`."""
    lengths = [len(request.q) for request in call.requests]
    pairs = {name: pair for name, *pair in zip(("out", "lse"), rows, other_rows, strict=True) if pair[1] is not None}
    within(call, {name: (got.float(), want.float(), 0) for name, (got, want) in pairs.items()}, lengths)
    for name, (got, want) in pairs.items():
        assert got.shape == want.shape, name
    unequal = _with_any({name: bits(got) != bits(want) for name, (got, want) in pairs.items()})
    assert not unequal, f"{unequal[0]}: the signs of zeros differ"


def _verify_form(call, result):
    case, q = call.case, next(iter(call.tensors.values()))
    out = result
    if case.lse and case.function != "decode":
        out, lse, *rest = result
        assert rest == ([] if case.function == "dense" else [None, None])
        assert (lse.shape, lse.dtype, lse.device) == ((*q.shape[:-3], case.heads, q.shape[-3]), torch.float32, q.device)
    assert (out.shape, out.device) == ((*q.shape[:-1], case.value_dim), q.device)
    assert out.dtype == getattr(torch, case.out_dtype)
    assert not case.out or out is call.arguments["out"]


def _verify_appended(call):
    case, lengths = call.case, [request.appended for request in call.requests]
    requests, comparisons = [rotated(case, request) for request in call.requests], {}
    for name in "kv":
        want = torch.cat([getattr(request, name)[len(request.k) - request.appended :] for request in requests])
        bound = torch.zeros_like(want)
        if name == "k":
            bound[..., : case.rotary_dim] = rotated_key_bound(case, want[..., : case.rotary_dim])
        got = take(call.arguments[f"{name}_cache"], call.appended_slots).float()
        comparisons[f"appended {name}"] = got, want, bound
    within(call, comparisons, lengths)


def _verify_nothing_else_changed(call, before):
    """Copies what the call should have written into the old contents, which must then equal the new."""
    written = {"out": call.query_rows} if call.case.out else {}
    if call.case.appended:
        written |= {"k_cache": call.appended_slots, "v_cache": call.appended_slots}
    for name, tensor in call.tensors.items():
        for other, index in written.items():
            view = call.arguments[other]
            if view.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr() and view.numel():
                before[name].as_strided(view.shape, view.stride(), view.storage_offset())[index] = bits(view)[index]
    differences = {name: whole_storage(tensor) != before[name] for name, tensor in call.tensors.items()}
    for name in _with_any(differences):
        tensor = call.tensors[name]
        changed = differences[name].nonzero().flatten() - tensor.storage_offset()
        raise AssertionError(
            f"{name} (shape {tuple(tensor.shape)}, strides {tensor.stride()}): {len(changed)} elements that the call "
            f"must leave alone have changed, at offsets {changed[0]} to {changed[-1]}"
        )


def _with_any(masks):
    """The names of those that are true somewhere, for one wait for the GPU."""
    return list(compress(masks, torch.stack([mask.any() for mask in masks.values()]).tolist()))


def _error(got, want):
    return (got - want).abs().masked_fill(got == want, 0)  # equal infinities agree


def within(call, comparisons, lengths):
    """`comparisons` has a result, its reference and a bound for each name. All are (rows, heads, ...)."""
    wrong = {name: ~(_error(got, want) <= bound) for name, (got, want, bound) in comparisons.items()}
    for name in _with_any(wrong):
        tensors = (torch.as_tensor(each).cpu() for each in (*comparisons[name], wrong[name]))
        raise AssertionError(_report(call, name, *tensors, lengths))


def _report(call, name, got, want, bound, wrong, lengths):
    """Says where the errors lie, since a GPU run is dear to repeat."""
    error, bound = _error(got, want), bound.expand(wrong.shape)
    starts = [0, *accumulate(lengths)]
    worst = tuple(map(int, torch.unravel_index((error.nan_to_num(torch.inf) * wrong).argmax(), error.shape)))
    owner = bisect_right(starts, worst[0]) - 1
    lines = [
        f"{name}: {wrong.sum()} of {wrong.numel()} values are wrong, and {got.isnan().sum()} are NaN, in {call.case}",
        f"worst: request {owner}, row {worst[0] - starts[owner]}, head and channel {worst[1:]}: got {got[worst]:.6g}, "
        f"expected {want[worst]:.6g}, error {error[worst]:.3g} against a bound of {bound[worst]:.3g}",
    ]
    failed = [(index, part) for index, part in enumerate(wrong.split(lengths)) if part.any()]
    for index, part in failed[:6]:
        axes = zip(("rows", "heads", "channels"), part.nonzero().T, strict=False)
        where = ", ".join(f"{axis} {_runs(values.unique().tolist())}" for axis, values in axes)
        request = call.requests[index]
        lines.append(f"request {index} ({len(request.q)} queries, {len(request.k)} keys): {where}")
    lines.append(f"wrong requests, of {len(lengths)}: {_runs([index for index, _ in failed])}")
    return "\n".join(lines)


def _runs(values):
    """[0, 1, 2, 7] reads "0-2 7"."""
    present = set(values)
    firsts = [value for value in values if value - 1 not in present]
    lasts = [value for value in values if value + 1 not in present]
    runs = [str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True)]
    return " ".join(runs[:8]) + (" ..." if len(runs) > 8 else "")
