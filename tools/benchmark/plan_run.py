"""Measure the plan/run wrappers against their limits.

With --cpu the cases shrink, the host's time for `run` is left out, and no limit is judged.
"""

import functools
import math
import random
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import jitattn
from jitattn.bench import measuring, timing
from jitattn.bench.cases import Case
from jitattn.bench.contenders import batched
from jitattn.bench.inputs import Inputs, Layout
from tools.benchmark import host
from tools.benchmark.run import Figure, Run

PAGE = 16
RUN_CASES = (
    Case("decode 1 x 4k", (1,), (4096,), page=PAGE),
    Case("decode 32 x 4k", (1,) * 32, (4096,) * 32, page=PAGE),
    Case("decode 256 x 1k", (1,) * 256, (1024,) * 256, page=PAGE),
    Case("prefill 4 x 2k", (2048,) * 4, (2048,) * 4, page=PAGE),
    Case("mixed", (1,) * 31 + (512,), (4096,) * 32, page=PAGE),
    Case("MLA 32 x 4k", (1,) * 32, (4096,) * 32, heads=128, kv_heads=1, dim=64, dim_v=512, page=64, mla=True),
)
HOST_CASE = Case("decode", (1,) * 8, (256,) * 8, page=PAGE)
PLAN_CASE = Case("256 requests", (1,) * 256, tuple(random.Random(0).choices(range(1, 8192), k=256)), page=PAGE)
TREE_CASE = Case("16 drafts over 4k keys, 32 requests", (16,) * 32, (4096 + 16,) * 32, page=PAGE)

MOST_RUN_RATIO, MOST_HOST_RATIO, MOST_PLAN_US, MOST_TREE_RATIO = 1.03, 1.0, 150.0, 1.10


def shrunk(case: Case, device: str) -> Case:
    if device != "cpu":
        return case
    queries = tuple(min(n, 16) for n in case.q_lens[-4:])
    return replace(case, q_lens=queries, kv_lens=tuple(n // 16 for n in case.kv_lens[-4:]))


def planner(case: Case, layout: Layout, wrapper: Any = None, **settings: Any) -> tuple[Any, Callable[[], None]]:
    """A wrapper and the call that plans it, with the lengths on the host and the pages on the device."""
    workspace, pages = torch.empty(0, device=layout.device), settings.pop("pages", layout.pages)
    cu_q, indptr, last = layout.cu_q.cpu(), layout.page_indptr.cpu(), layout.last_page_len.cpu()
    sizes = case.heads, case.kv_heads, case.dim, case.page
    given: tuple[Any, ...]
    if case.mla:
        wrapper = jitattn.BatchMLAPagedAttentionWrapper(workspace)
        given = cu_q, indptr, pages, layout.kv_lens.cpu(), case.heads, case.dim_v, case.dim, case.page, True, case.scale
    elif case.name.startswith("decode"):
        wrapper, given = wrapper or jitattn.BatchDecodeWithPagedKVCacheWrapper(workspace), (indptr, pages, last, *sizes)
    else:
        wrapper = wrapper or jitattn.BatchPrefillWithPagedKVCacheWrapper(workspace)
        given, settings = (cu_q, indptr, pages, last, *sizes), {"causal": True} | settings
    plan = functools.partial(wrapper.plan, *given, q_data_type=case.dtype, **settings)
    plan()
    return wrapper, plan


def through_run(case: Case, layout: Layout, **settings: Any) -> measuring.Call:
    wrapper, _ = planner(case, layout, **settings)
    if case.mla:
        return lambda x: wrapper.run(x.qv, x.q, x.v_pages[:, :, 0], x.k_pages[:, :, 0])
    return lambda x: wrapper.run(x.q, (x.k_pages, x.v_pages))


def for_graphs(layout: Layout, room: int = 1) -> Any:
    """A decode wrapper in CUDA-graph mode, whose buffer holds `room` times the pages."""
    buffers = layout.page_indptr.clone(), layout.pages.repeat(room), layout.last_page_len.clone()
    return jitattn.BatchDecodeWithPagedKVCacheWrapper(torch.empty(0, device=layout.device), "NHD", True, True, *buffers)


def through_graph_mode(case: Case, layout: Layout) -> measuring.Call:
    """As a server has it: the kernels get no bound on the keys but the size of a large buffer."""
    return through_run(case, layout, wrapper=for_graphs(layout, room=32))


def through_kvcache(case: Case, layout: Layout) -> measuring.Call:
    """In its fastest form: with dense queries where the lengths allow, and with both bounds."""
    given: dict[str, Any] = {
        "page_table": layout.table,
        "cache_seqlens": layout.kv_lens,
        "causal": True,
        "max_seqlen_k": max(case.kv_lens),
    }
    if not case.uniform:
        given |= {"cu_seqlens_q": layout.cu_q, "max_seqlen_q": max(case.q_lens)}

    def shaped(q: Tensor | None) -> Any:
        return batched(case, q) if case.uniform and q is not None else q

    return lambda x: jitattn.flash_attn_with_kvcache(shaped(x.q), x.k_pages, x.v_pages, qv=shaped(x.qv), **given)


def run_on_the_device(device: str) -> Iterator[Figure]:
    for case in RUN_CASES:
        contenders = {"run": through_run, "kvcache": through_kvcache}
        if case.name.startswith("decode"):
            contenders["graph"] = through_graph_mode
        row = measuring.measure(shrunk(case, device), contenders, device)
        if failures := {name: result.failed for name, result in row.items() if result.failed}:
            yield Figure(f"run, {case.name}", failure=str(failures))
            continue
        us = measuring.times(row)
        yield Figure(f"run, {case.name}", us["run"], baseline=us["kvcache"], limit=MOST_RUN_RATIO)
        if "graph" in us:
            yield Figure(f"run in CUDA-graph mode, {case.name}", us["graph"], baseline=us["kvcache"])


def run_on_the_host(device: str) -> Iterator[Figure]:
    layout = Layout(HOST_CASE, device)
    x, (wrapper, _) = Inputs(HOST_CASE, layout), planner(HOST_CASE, layout)
    q, k, v, dense_q, whole = x.q, x.k_pages, x.v_pages, x.q[:, None], torch.stack((x.k_pages, x.v_pages), 1)
    table, lengths = layout.table, layout.kv_lens
    attend: Callable[..., object] = jitattn.flash_attn_with_kvcache
    pairs = {
        "K and V apart": (
            lambda: wrapper.run(q, (k, v)),
            lambda: attend(dense_q, k, v, page_table=table, cache_seqlens=lengths, causal=True),
        ),
        "one tensor, which both must unbind": (
            lambda: wrapper.run(q, whole),
            lambda: attend(dense_q, *whole.unbind(1), page_table=table, cache_seqlens=lengths, causal=True),
        ),
    }
    for name, (run, kvcache) in pairs.items():
        us = host.repeated_times({"run": run, "kvcache": kvcache}, device)
        yield Figure(f"run on the host, {name}", us["run"], baseline=us["kvcache"], limit=MOST_HOST_RATIO)


def plans(device: str) -> Iterator[Figure]:
    decode, prefill = replace(PLAN_CASE, name="decode"), PLAN_CASE
    layout = Layout(PLAN_CASE, device)
    steps = {
        "decode": planner(decode, layout)[1],
        "decode in CUDA-graph mode": planner(decode, layout, for_graphs(layout))[1],
        f"decode, {len(layout.pages)} pages on the host": planner(decode, layout, pages=layout.pages.cpu())[1],
        "prefill": planner(prefill, layout)[1],
    }
    for name, us in host.repeated_times(steps, device).items():
        yield Figure(f"plan for 256 requests, {name}", us, limit=MOST_PLAN_US, failure=wait_in(steps[name], device))


def wait_in(plan: Callable[[], None], device: str) -> str:
    if device == "cpu":
        return ""
    torch.cuda._sleep(200_000_000)  # type: ignore[no-untyped-call]  # a tenth of a second
    plan()
    waited = torch.cuda.current_stream().query()
    torch.cuda.synchronize()
    return "it waited for the GPU" if waited else ""


def draft_tree(device: str) -> Iterator[Figure]:
    case = shrunk(TREE_CASE, device)
    layout, drafts, rng = Layout(case, device), case.q_lens[0], random.Random(0)
    tree = torch.eye(drafts, dtype=torch.bool)
    for token in range(1, drafts):
        tree[token] |= tree[rng.randrange(token)]
    seen = torch.cat((tree.new_ones(drafts, case.kv_lens[0] - drafts), tree), 1).to(device)
    mask = seen.flatten().repeat(len(case.q_lens))
    calls = {"tree": through_run(case, layout, custom_mask=mask), "causal": through_run(case, layout)}
    draws = [Inputs(case, layout) for _ in range(2)]  # each is far larger than L2

    x, keys = draws[0], case.kv_lens[0]
    q, k, v = (each.float().transpose(0, 1) for each in (x.q[-drafts:], x.k[-keys:], x.v[-keys:]))
    wanted = torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=seen, enable_gqa=True).transpose(0, 1)
    errors = {name: float((call(x)[-drafts:] - wanted).norm() / wanted.norm()) for name, call in calls.items()}
    if not errors["tree"] < measuring.MOST_ERROR < errors["causal"]:
        yield Figure("tree", failure=f"it must match float32, and causal must not, but their errors are {errors}")
        return

    steps = {name: [functools.partial(call, x) for x in draws * 4] for name, call in calls.items()}
    us = timing.medians({name: timing.recorded(each, device) for name, each in steps.items()})
    yield Figure(f"tree against causal, {case.name}", us["tree"], baseline=us["causal"], limit=MOST_TREE_RATIO)
    plan = planner(case, layout, custom_mask=mask)[1]
    yield Figure("plan for that tree", host.time_of([plan] * 20, device), failure=wait_in(plan, device))


def main(run: Run) -> None:
    on_gpu = run.device == "cuda"
    for measure in [run_on_the_host] * on_gpu + [plans, run_on_the_device, draft_tree]:
        try:
            run.report(figure if on_gpu else replace(figure, limit=math.inf) for figure in measure(run.device))
        except Exception:  # one failure should not cost the other figures
            run.report([Figure(measure.__name__, failure=traceback.format_exc())])
