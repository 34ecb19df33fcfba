"""fp8 with descales, and MLA's second query."""

from dataclasses import replace

from tests.support.backends import ON_GPU, for_cases
from tests.support.call import prepare
from tests.support.case import FP8, LONG, SHORT, Case, decodes, short_and_long
from tests.support.check import check, verify
from tests.support.reference import attend
from tests.support.requests import draw_requests

MLA = {"qv": True, "head_dim": 64, "head_dim_v": 512, "kv_heads": 1, "group": 16}


@for_cases(
    [
        *(
            case
            for dtypes in ({"dtype": FP8}, {"kv_dtype": FP8})
            for case in (
                *short_and_long(descales="per_head", **dtypes),
                *short_and_long(function="kvcache", page_size=16, descales="per_head", batch_idx=True, **dtypes),
                Case(decodes(5000, 1, 300), "kvcache", page_size=16, descales="expanded", sinks="float32", **dtypes),
                Case(((200, 200),) * 2, "dense", descales="per_head", out=False, **dtypes),
            )
        ),
        *(Case(((3, 9), (1, 20)), dtype=FP8, descales=form) for form in ("", "expanded", "scalar")),
        *(Case(LONG, dtype=FP8, views=views) for views in ("sliced", "halves", "misaligned", "spaced")),
        Case(SHORT, "kvcache", dtype=FP8, page_size=16, descales="per_head", appended=(2, 1), views="side_by_side"),
        *short_and_long(dtype="float16", kv_dtype=FP8, descales="per_head", softcap=10.0, window=(40, 0), head_dim=64),
    ]
)
def test_fp8(backend, case):
    check(case, backend.device)


@for_cases([Case(descales="per_head"), Case(function="kvcache", page_size=16, descales="expanded")])
def test_descales_do_not_apply_to_16_bit_tensors(backend, case):
    check(case, backend.device)


@for_cases(
    (
        Case(decodes(131072), "kvcache", page_size=16, kv_heads=8, group=5, descales="per_head", **dtypes)
        for dtypes in ({"kv_dtype": FP8}, {"dtype": FP8})
    ),
    ON_GPU,
)
def test_fp8_loses_no_accuracy_on_many_keys(backend, case):
    """The usual bound is useless here, since plain PyTorch rounds nearly every probability to zero."""

    def relative_error(case, request, splits):
        call = prepare(case, backend.device, [request])
        result = call.run(num_splits=splits)
        verify(call, result)
        want = attend(case, request)[0]
        return ((call.rows_of(result)[0] - want).norm(dim=-1) / want.norm(dim=-1)).mean().item()

    (request,) = draw_requests(case, backend.device)
    one_head = replace(request, q=request.q[:, :5], k=request.k[:, :1], v=request.v[:, :1])
    one_head = replace(one_head, descales=request.descales[:, :1])
    for each_case, each in [(case, request), (replace(case, kv_heads=1), one_head)]:
        on_few_keys = relative_error(each_case, replace(each, k=each.k[:4096], v=each.v[:4096]), 1)
        for splits in (0, 1):
            assert relative_error(each_case, each, splits) <= 2 * on_few_keys


@for_cases(
    Case(lengths, **{"function": "kvcache", "page_size": 64, "views": "side_by_side"} | MLA | fields)
    for fields in [
        {},
        {"group": 128, "page_size": 1},
        {"only_qv": True},
        {"appended": (1,), "rotary_dim": 64, "scale": 0.07},
        {"kv_dtype": FP8, "descales": "per_head"},
        {"dtype": FP8, "descales": "per_head", "group": 128, "sinks": "float32"},
        {"dtype": FP8, "descales": "per_head", "page_size": 8, "window": (90, 0), "softcap": 20.0},
        {"dtype": "float16", "kv_dtype": FP8, "group": 24, "page_size": 3, "profile": "rising", "peak": 60.0},
        {"dtype": FP8, "head_dim_v": 256, "page_size": 16},
        {"dtype": "float16", "kv_dtype": FP8, "head_dim": 32, "head_dim_v": 256, "page_size": 1, "softcap": 20.0},
        {"function": "varlen", "page_size": 0, "views": "misaligned", "head_dim_v": 256, "kv_heads": 2},
    ]
    for lengths in (((1, 70), (2, 3)), decodes(3000, 64, 0, 129), ((70, 200), (2, 900)))
)
def test_mla(backend, case):
    check(case, backend.device)


@for_cases([Case(decodes(70, 9), "kvcache", page_size=64, only_qv=True, **MLA)])
def test_only_qv_needs_neither_q_nor_keys(backend, case):
    call = prepare(case, backend.device)
    verify(call, call.run(q=None, k_cache=None))
