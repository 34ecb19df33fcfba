"""Each error names the argument, and comes before anything is compiled or written."""

import inspect

import numpy as np
import pytest
import torch

import jitattn
from tests.support.small_calls import FP8, appending, dense, ints, kvcache, misaligned, paged, randn, rotating, varlen

F32 = torch.float32

TYPE_ERRORS = [
    (dense, {"q": None}, "q is None"),
    (dense, {"k": [1.0]}, "k has type list"),
    (dense, {"v": np.zeros((2, 7, 2, 64))}, "v has type ndarray"),
    (dense, {"q": randn(2, 5, 4, 64).to("meta")}, "q is a sparse, nested or meta"),
    (dense, {"k": randn(2, 7, 2, 64).to_sparse()}, "k is a sparse"),
    (dense, {"q": randn(2, 5, 4, 64).double()}, "q has dtype torch.float64"),
    (dense, {"k": randn(2, 7, 2, 64).half()}, "k has dtype torch.float16.*bfloat16"),
    (dense, {"v": randn(2, 7, 2, 64, dtype=FP8)}, "v has dtype torch.float8_e4m3fn"),
    (dense, {"q": randn(2, 5, 4, 64, dtype=FP8)}, "k has dtype torch.bfloat16"),
    (dense, {"qv": randn(2, 5, 4, 64).half()}, "qv has dtype"),
    (dense, {"out": randn(2, 5, 4, 64).float()}, "out has dtype torch.float32"),
    (dense, {"k_descale": 0.5}, "k_descale has type float"),
    (dense, {"k_descale": randn(2, 2)}, "k_descale has dtype"),
    (dense, {"sinks": ints(1, 2, 3, 4)}, "sinks has dtype"),
    (dense, {"alibi_slopes": randn(4)}, "alibi_slopes has dtype"),
    (dense, {"softmax_scale": "0.5"}, "softmax_scale is '0.5'"),
    (dense, {"softmax_scale": torch.tensor(0.5)}, "softmax_scale is a tensor"),
    (dense, {"causal": torch.tensor(True)}, "causal is a tensor"),
    (dense, {"causal": "no"}, "causal is 'no'"),
    (dense, {"causal": 0.125}, "causal is 0.125"),
    (dense, {"window_size": 128}, "window_size has type int"),
    (dense, {"window_size": (1.5, 0)}, r"window_size\[0\] is 1.5"),
    (dense, {"casual": True}, "'casual'"),
    (varlen, {"cu_seqlens_q": ints(0, 3, 8).long()}, "cu_seqlens_q has dtype torch.int64"),
    (varlen, {"sinks": randn(4), "s_aux": randn(4)}, "both sinks and s_aux"),
    (varlen, {"cu_seqlens_k": [0, 5, 12]}, "cu_seqlens_k has type list"),
    (varlen, {"max_seqlen_q": torch.tensor([5, 5])}, "max_seqlen_q is a tensor"),
    (kvcache, {"cache_seqlens": ints(5, 9).long()}, "cache_seqlens has dtype"),
    (kvcache, {"cache_seqlens": [5, 9]}, r"cache_seqlens is \[5, 9\]"),
    (kvcache, {"k_cache": None}, "k_cache is None"),
    (paged, {"page_table": ints((3, 1), (2, 7)).long()}, "page_table has dtype"),
    (appending, {"k": randn(2, 3, 2, 64).half()}, "^k has dtype torch.float16, but must be k_cache's"),
    (rotating, {"rotary_cos": randn(16, 16).half()}, "rotary_cos has dtype"),
    (rotating, {"rotary_sin": randn(16, 16)}, "rotary_sin has dtype"),
]

VALUE_ERRORS = [
    (dense, {"softmax_scale": 1e40}, r"softmax_scale is 1e\+40"),
    (dense, {"softcap": 1e40}, r"softcap is 1e\+40"),
    (dense, {"softcap": 1e-50}, "softcap is 1e-50"),
    (appending, {"v_cache": randn(1, 16, 2, 64).expand(2, -1, -1, -1)}, "v_cache has strides .* share memory"),
    (dense, {"q": randn(10, 4, 64)}, r"q has shape \(10, 4, 64\).*cu_seqlens_q"),
    (dense, {"q": randn(2, 5, 3, 64)}, "q has 3 heads.*transpose"),
    (dense, {"q": randn(2, 5, 0, 64)}, "q has shape"),
    (dense, {"q": randn(2, 5, 4, 32)}, "k has head size 64"),
    (dense, {"q": randn(3, 5, 4, 64)}, "k has 2 rows, but there are 3 requests"),
    (dense, {"v": randn(2, 6, 2, 64)}, "v has shape"),
    (dense, {"qv": randn(2, 5, 4, 32)}, "qv has shape"),
    (dense, {"only_qv": True}, "qv is None"),
    (dense, {"out": randn(2, 4, 5, 64)}, "out has shape"),
    (dense, {"out": randn(2, 5, 4, 128)[..., ::2]}, "out has strides"),
    (dense, {"out": randn(1, 5, 4, 64).expand(2, -1, -1, -1)}, "out has strides"),
    (dense, {"q_descale": randn(2, 4, dtype=F32)}, "q_descale has shape"),
    (dense, {"sinks": randn(2)}, "sinks has shape"),
    (dense, {"alibi_slopes": randn(3, 4, dtype=F32)}, "alibi_slopes has shape"),
    (dense, {"softmax_scale": float("nan")}, "softmax_scale is nan"),
    (dense, {"softcap": -1.0}, "softcap is -1.0"),
    (dense, {"window_size": (1, 2, 3)}, "window_size is"),
    (dense, {"attention_chunk": -4}, "attention_chunk is -4"),
    (dense, {"sm_margin": -1}, "sm_margin is -1"),
    (varlen, {"q": randn(2, 4, 4, 64)}, "q has shape.*cu_seqlens_q is given"),
    (varlen, {"cu_seqlens_q": ints()}, "cu_seqlens_q has shape"),
    (varlen, {"cu_seqlens_k": ints(0, 12)}, "cu_seqlens_k has shape"),
    (varlen, {"cu_seqlens_k": None}, "k has shape.*cu_seqlens_k"),
    (varlen, {"seqused_q": ints(1, 1, 1)}, "seqused_q has shape"),
    (varlen, {"max_seqlen_k": -1}, "max_seqlen_k is -1"),
    (varlen, {"page_table": ints((0,), (1,))}, "k has shape.*page_size"),
    (kvcache, {"cache_seqlens": ints(5)}, "cache_seqlens has shape"),
    (kvcache, {"cache_seqlens": 17}, "cache_seqlens is 17"),
    (kvcache, {"cache_leftpad": ints(1, 2, 3)}, "cache_leftpad has shape"),
    (kvcache, {"k_cache": randn(3, 16, 2, 64), "v_cache": randn(3, 16, 2, 64)}, "k_cache has 3 rows.*cache_batch_idx"),
    (kvcache, {"k_cache": misaligned(randn(2, 16, 2, 64))}, "k_cache starts 2 bytes past"),
    (kvcache, {"v_cache": randn(2, 16, 2, 68)[..., :64]}, "v_cache has strides.*aligned"),
    (kvcache, {"v_cache": randn(2, 16, 2, 128)[..., ::2]}, "v_cache has strides.*last stride"),
    (kvcache, {"rotary_cos": randn(16, 16), "rotary_sin": randn(16, 16)}, "rotary_cos is given.*k and v"),
    (paged, {"page_table": ints(3, 1)}, "page_table has shape"),
    (paged, {"page_table": ints((3, 1, 8, 0))}, "page_table has 1 rows"),
    (appending, {"v": None}, "^k is given, but v is None"),
    (appending, {"cache_seqlens": None}, "cache_seqlens is None"),
    (appending, {"cache_seqlens": 14}, "cache_seqlens is 14"),
    (appending, {"k": randn(2, 17, 2, 64), "v": randn(2, 17, 2, 64)}, "17 new tokens"),
    (appending, {"k": randn(2, 3, 4, 64)}, "^k has shape"),
    (appending, {"v": randn(2, 2, 2, 64)}, "^v has shape"),
    (appending, {"cu_seqlens_k_new": ints(0, 3, 6)}, "^k has shape.*cu_seqlens_k_new"),
    (appending, {"sinks": randn(3)}, "sinks has shape"),
    (rotating, {"rotary_sin": None}, "rotary_sin is None"),
    (rotating, {"rotary_cos": randn(16, 12, dtype=F32)}, "rotary_cos has shape"),
    (rotating, {"rotary_cos": randn(16, 40, dtype=F32)}, "rotary_cos has shape"),
    (rotating, {"rotary_sin": randn(15, 16, dtype=F32)}, "rotary_sin has shape"),
]

UNSERVED = [
    (call, {name: value}, name)
    for call in (dense, varlen, kvcache)
    for name, value in {"cp_world_size": 2, "output_scale": randn(2)}.items()
] + [(varlen, {"cp_world_size": 2}, "cp_world_size is 2"), (varlen, {"aux_tensors": [randn(2)]}, "aux_tensors")]

# What only the contents reveal. On a CPU, reading them is free.
OUT_OF_RANGE = [
    (varlen, {"cu_seqlens_q": ints(0, 3, 9)}, "cu_seqlens_q.* is 9"),
    (varlen, {"cu_seqlens_k": ints(0, 7, 5)}, "cu_seqlens_k.* is -2"),
    (kvcache, {"cache_seqlens": ints(5, 17)}, "cache_seqlens.* is 17"),
    (kvcache, {"cache_batch_idx": ints(0, -1)}, "cache_batch_idx.* is -1"),
    (paged, {"page_table": ints((3, -1, 8, 0), (2, 7, 5, 4))}, "page_table.* is -1"),
    (paged, {"page_table": ints((3, 9, 8, 0), (2, 7, 5, 4)), "softcap": 5.0}, "page_table.* is 9"),
    (appending, {"cache_seqlens": ints(5, 14)}, "cache_seqlens.* is 16"),
    (rotating, {"rotary_seqlens": ints(5, 14)}, "rotary_seqlens.* is 16"),
]


def named(rows):
    return [pytest.param(*row, id=f"{row[-3].__name__}-{row[-1]}") for row in rows]


@pytest.mark.parametrize(
    ("error", "call", "changes", "message"),
    named(
        (error, *row)
        for error, rows in {TypeError: TYPE_ERRORS, ValueError: VALUE_ERRORS, NotImplementedError: UNSERVED}.items()
        for row in rows
    ),
)
def test_a_bad_argument_raises_before_any_backend_is_prepared(error, call, changes, message, pretend):
    prepared = pretend()
    call()()  # what was prepared for the good call must not let the bad one through
    prepared.clear()
    with pytest.raises(error, match=message):
        call(**changes)()
    assert not prepared


@pytest.mark.parametrize(("call", "changes", "message"), named(OUT_OF_RANGE))
def test_lengths_out_of_range_raise_on_a_cpu_and_change_nothing(call, changes, message):
    bad = call(**changes)
    before = {name: value.clone() for name, value in bad.keywords.items() if torch.is_tensor(value)}
    with pytest.raises(ValueError, match=message):
        bad()
    assert all(torch.equal(bad.keywords[name], value) for name, value in before.items())


@pytest.mark.parametrize(
    ("changes", "plain"),
    [
        ({"window_size": [np.int64(2), np.int32(0)], "causal": np.True_}, {"window_size": (2, 0)}),
        ({"window_size": None, "attention_chunk": None, "softcap": None}, {}),
        ({"window_size": (2**70, -(2**70)), "attention_chunk": 2**40}, {"window_size": (99, -1)}),
        ({"softmax_scale": np.float32(0.5), "softcap": 3}, {"softmax_scale": 0.5, "softcap": 3.0}),
        ({"cache_seqlens": np.int64(6)}, {"cache_seqlens": ints(6, 6)}),
        ({"cache_seqlens": ints(5, 0, 9, 0)[::2]}, {}),
        ({"ver": 4, "fa_version": 2, "deterministic": True, "dropout_p": 0.0, "score_mod": None}, {}),
        ({"cu_seqlens_k_new": ints(0, 5, 14, 20)}, {}),
    ],
    ids=str,
)
def test_other_spellings_mean_the_same(changes, plain):
    assert torch.equal(kvcache(**changes)(), kvcache(**plain)())


@pytest.mark.parametrize("zero", [0.0, -0.0, 0, np.float32(0)], ids=repr)
@pytest.mark.parametrize(
    ("rest", "keywords"), [((), {"causal": True}), ((), {"softmax_scale": 0.5}), ((None, True), {})], ids=str
)
def test_flash_attention_2_s_dropout_is_not_taken_for_a_scale(zero, rest, keywords):
    with pytest.raises(ValueError, match="dropout_p in FlashAttention-2"):
        jitattn.flash_attn_func(*dense().keywords.values(), zero, *rest, **keywords)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_scale_is_served_by_position_and_zero_by_keyword(compiled):
    q, k, v = dense().keywords.values()

    def calls(scale):
        return jitattn.flash_attn_func(q, k, v, scale, True), jitattn.flash_attn_func(q, k, v, softmax_scale=0.0)

    torch.compiler.reset()
    run = torch.compile(calls, backend="eager", fullgraph=True) if compiled else calls
    for scale in (0.5, 0.25):  # the second is a symbol in the graph
        scaled, uniform = run(scale)
        assert torch.equal(scaled, dense(softmax_scale=scale, causal=True)())
    torch.testing.assert_close(uniform[:, 0, ::2], v.float().mean(1).to(v.dtype), atol=1e-2, rtol=0)
    with pytest.raises((ValueError, torch._dynamo.exc.Unsupported), match="dropout_p in FlashAttention-2"):
        run(0.0)


def test_the_scale_is_one_argument():
    assert [*inspect.signature(jitattn.flash_attn_func).parameters][:5] == ["q", "k", "v", "softmax_scale", "causal"]
    with pytest.raises(TypeError, match="softmax_scale by keyword and as the fourth"):
        jitattn.flash_attn_func(*dense().keywords.values(), 0.1, softmax_scale=0.5)


@pytest.mark.parametrize(
    ("call", "rest", "message"),
    [
        (dense, (0.1, 0.125), "causal is 0.125"),
        (dense, (0.1, None, True), "qv has type bool"),
        (varlen, (5, 7, 0.0), "dropout_p only in FlashAttention-2"),
        (varlen, (5, 7, 0, 0.125, True), "dropout_p only in FlashAttention-2"),
        (kvcache, (None, None, None, None, ints(5, 9)), "rotary_sin is given"),
        (kvcache, (None, None, None, None, 5), "rotary_sin has type int"),
        (kvcache, (None, None, randn(16, 16), randn(16, 16)), "qv has shape"),
        (kvcache, (*[None] * 7, ints((0,), (1,))), "cache_leftpad has shape"),
        (kvcache, (*[None] * 8, 0.125, True), "has type (float|bool)"),
    ],
)
def test_other_calls_in_flash_attention_2_s_order_raise(call, rest, message):
    tensors = [tensor for name, tensor in call().keywords.items() if name != "cache_seqlens"]
    with pytest.raises((TypeError, ValueError), match=message):
        call().func(*tensors, *rest)


def test_the_varlen_function_takes_vllm_s_names():
    call = {"k": randn(4, 4, 2, 64), "v": -randn(4, 4, 2, 64)}
    ours = {"page_table": ints((3, 1), (0, 2)), "qv": -randn(8, 4, 64), "sinks": randn(4)}
    theirs = dict(zip(("block_table", "q_v", "s_aux"), ours.values(), strict=True))
    assert torch.equal(varlen(**call, **theirs)(), varlen(**call, **ours)())
