"""The top-level functions take what FlashAttention takes, and send another library's arguments to its module."""

import pytest
import torch

import jitattn
from tests.support.small_calls import appending, dense, ints, kvcache, randn, varlen


@pytest.mark.parametrize(
    ("call", "given", "plain"),
    [
        (dense, {"window_size": torch.tensor([3, 0])}, {"window_size": (3, 0)}),
        (dense, {"window_size": (torch.tensor(2), -1)}, {"window_size": (2, -1)}),
        (varlen, {"max_seqlen_q": torch.tensor(5), "max_seqlen_k": ints(7)}, {}),
        (kvcache, {"max_seqlen_k": torch.tensor(9)}, {}),
        (kvcache, {"rotary_seqlens": ints(1, 2)}, {}),
        (appending, {"rotary_seqlens": ints(1, 2)}, {}),
    ],
)
def test_it_means_what_the_plain_form_means(call, given, plain):
    assert torch.equal(call(**given)(), call(**plain)())


def test_a_tensor_as_a_bound_does_not_break_a_graph():
    q, offsets = randn(8, 4, 64), ints(0, 3, 8)

    def attend(q, offsets):
        return jitattn.flash_attn_varlen_func(q, q, q, offsets, offsets, offsets.diff().max(), offsets.diff().max())

    assert torch.equal(torch.compile(attend, fullgraph=True, backend="eager")(q, offsets), attend(q, offsets))


def test_a_page_table_needs_no_cu_seqlens_k():
    q, pool = randn(1, 2, 64), randn(1, 16, 2, 64)
    out = jitattn.flash_attn_varlen_func(q, pool, pool, ints(0, 1), seqused_k=ints(4), block_table=ints((0,)))
    torch.testing.assert_close(out, jitattn.flash_attn_func(q[None], pool[:, :4], pool[:, :4])[0])


PACKED = (*(randn(8, 2, 64),) * 3, ints(0, 8), ints(0, 8), 8, 8)


@pytest.mark.parametrize(
    ("call", "module"),
    [
        (lambda: jitattn.flash_attn_varlen_func(*PACKED, 0.0), "compat.flash_attn."),
        (lambda: jitattn.flash_attn_func(*[randn(1, 8, 2, 64)] * 3, 0.0), "compat.flash_attn,"),
        (kvcache(block_table=ints((0,), (1,))), "compat.flash_attn."),
        (lambda: jitattn.flash_attn_varlen_func(*PACKED, None, None, 0.125, True), "compat.flash_attn_interface"),
        (varlen(return_attn_probs=True), "compat.flash_attn_interface"),
        (dense(is_causal=True), "compat.torch"),
        (dense(sm_scale=0.1), "compat.flashinfer"),
        (kvcache(s_aux=randn(4)), "integrations.vllm"),
    ],
)
def test_another_dialect_gets_the_name_of_its_module(call, module):
    with pytest.raises((TypeError, ValueError)) as raised:
        call()
    assert f"jitattn.{module}" in str(raised.value)
