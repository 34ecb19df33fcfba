"""torch.compile, beyond the plain calls of the numerical suite."""

import pytest
import torch

import jitattn
from jitattn.dispatch import operators, written_views
from jitattn.dispatch.spellings import KVCACHE
from tests.support.small_calls import dense, ints, kvcache, paged, randn

SLOW = pytest.mark.exhaustive  # Inductor compiles C++ for 20 s


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function):
    return torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")


@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_graph_serves_all_lengths():
    def step(q, caches, new, length, longest):
        return jitattn.flash_attn_with_kvcache(
            q, *caches, new, -new, cache_seqlens=length, max_seqlen_k=longest, window_size=(longest, 0)
        )

    fast = compiled(step)
    for batch, tokens, length in ((3, 5, 7), (6, 9, 11), (7, 3, 20)):
        q, new = randn(batch, tokens, 4, 64), randn(batch, tokens, 2, 64)
        caches, eager = ([randn(batch, 2 * length + 20, 2, 64) for _ in "kv"] for _ in range(2))
        assert torch.equal(fast(q, caches, new, length, length + 10), step(q, eager, new, length, length + 10))
        torch.testing.assert_close(caches, eager, rtol=0, atol=0)


@pytest.mark.parametrize(
    "call",
    [
        dense(softmax_scale=0.3, softcap=2, causal=1, window_size=[3, 0], return_attn_probs=True),
        kvcache(q=None, k_cache=None, qv=randn(2, 3, 4, 64), only_qv=True, ver=3, dropout_p=0.0),
    ],
)
def test_scalars_and_keywords(call):
    torch.testing.assert_close(compiled(lambda **named: call.func(**named))(**call.keywords), call(), rtol=0, atol=0)


def test_paged_decode_and_a_backend_class():
    bound = jitattn.get_attn_backend(4, 64, 2, None, torch.bfloat16, "auto", 4, device="cpu")

    def both(q, k_cache, v_cache, cache_seqlens, page_table):
        out = torch.empty_like(q[:, 0])
        jitattn.paged_decode(q[:, 0], k_cache, v_cache, page_table, cache_seqlens, out, scale=0.125, max_seq_len=9)
        return out, bound.flash_attn_with_kvcache(
            q, k_cache, v_cache, cache_seqlens=cache_seqlens, page_table=page_table
        )

    call = paged(q=randn(2, 1, 4, 64))
    decoded, out = compiled(both)(**call.keywords)
    assert torch.equal(out, call())
    assert torch.equal(decoded, out[:, 0])


def test_a_bad_argument_is_still_named():
    with pytest.raises(TypeError, match=r"cache_seqlens has dtype torch\.int64"):
        compiled(lambda **named: jitattn.flash_attn_with_kvcache(**named))(
            **kvcache(cache_seqlens=ints(1, 2).long()).keywords
        )


def test_gradients_are_not_lost():
    def loss(q, k, v):
        return jitattn.flash_attn_func(q * 2, k, v, causal=True).square().sum()

    inputs = [tensor.float().requires_grad_() for tensor in dense().keywords.values()]
    got = torch.autograd.grad(torch.compile(loss, backend="aot_eager")(*inputs), inputs)
    torch.testing.assert_close(got, torch.autograd.grad(loss(*inputs), inputs))


@pytest.mark.parametrize("appends", [False, True])
def test_the_operators_declare_what_they_write(appends):
    new = randn(2, 3, 2, 64) if appends else None
    q, k, v, lengths = kvcache().keywords.values()
    call = operators._DEFAULTS | {
        "entry": KVCACHE,
        "q": q,
        "k": k,
        "v": v,
        "seqused_k": lengths,
        "k_new": new,
        "v_new": new,
    }
    call |= {"out": torch.zeros_like(q), "lse": torch.zeros(2, 4, 3), "return_softmax_lse": True}
    operator = torch.ops.jitattn.append_and_run if appends else torch.ops.jitattn.run
    cuts = [[]] * (4 if appends else 2)
    results = torch.library.opcheck(operator.default, (*call.values(), *cuts))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.exhaustive
def test_inductor_writes_views_at_their_own_offsets():
    def step(q, cache, new, lengths, buffer):
        k_cache, v_cache, out = cache[:, 0], cache[:, 1], buffer[len(q) :]
        jitattn.flash_attn_with_kvcache(q, k_cache, v_cache, new, new, cache_seqlens=lengths, out=out)

    fast = torch.compile(step, fullgraph=True, dynamic=True)
    for capacity in (20, 24):
        inputs = [
            randn(3, 5, 4, 64),
            randn(3, 2, capacity, 2, 64),
            randn(3, 5, 2, 64),
            ints(4, 0, 9),
            randn(6, 5, 4, 64),
        ]
        eager = [tensor.clone() for tensor in inputs]
        fast(*inputs)
        step(*eager)
        torch.testing.assert_close(inputs, eager, rtol=0, atol=0)


def append(q, k_cache, v_cache, new, lengths):
    return jitattn.flash_attn_with_kvcache(q, k_cache, v_cache, new, -new, cache_seqlens=lengths)


def cut_and_append(q, cache, new, lengths):
    return append(q, cache[:, 0], cache[:, 1], new, lengths)


@pytest.mark.parametrize(
    ("backend", "step", "caches"),
    [
        pytest.param("inductor", append, lambda layer: layer.view(2, 3, 20, 2, 64).unbind(0), marks=SLOW),
        pytest.param("inductor", append, lambda layer: layer.unbind(1), marks=SLOW),
        ("aot_eager", cut_and_append, lambda layer: [layer]),
    ],
    ids=["halves", "interleaved", "cut inside"],
)
@pytest.mark.parametrize("as_before_2_13", sorted({True, written_views.COPIES_WRONGLY}))
@torch.inference_mode()
def test_the_caches_of_all_layers_may_share_one_buffer(backend, step, caches, as_before_2_13, monkeypatch):
    monkeypatch.setattr(written_views, "COPIES_WRONGLY", as_before_2_13)
    torch.compiler.reset()
    fast = torch.compile(step, fullgraph=True, dynamic=True, backend=backend)
    q, new, lengths, buffer = randn(3, 5, 4, 64), randn(3, 5, 2, 64), ints(4, 0, 9), randn(2, 3, 2, 20, 2, 64)
    eager = buffer.clone()
    for layer in range(2):
        out = fast(q, *caches(buffer[layer]), new, lengths)
        assert torch.equal(out, step(q, *caches(eager[layer]), new, lengths))
        assert torch.equal(buffer, eager)


@torch.no_grad()
def test_keys_and_values_may_be_views_that_overlap():
    """As in transformers' paged cache, where only the page table keeps them apart."""

    def step(q, k_cache, v_cache, new):
        return jitattn.flash_attn_with_kvcache(q, k_cache, v_cache, new, -new, cache_seqlens=ints(5), page_table=table)

    torch.compiler.reset()
    q, new, table, buffer = randn(1, 1, 4, 64), randn(1, 1, 2, 64), ints(0, 2)[None], randn(5, 3, 2, 64)
    eager, fast = buffer.clone(), torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(fast(q, buffer[:-1], buffer[1:], new), step(q, eager[:-1], eager[1:], new))
    assert torch.equal(buffer, eager)


def test_a_layer_with_weights_exports_and_keeps_its_gradients():
    class Layer(torch.nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            return jitattn.flash_attn_func(x, x, x, causal=True)

    layer, x = Layer(16, 16), torch.randn(1, 8, 2, 16)
    results = [
        (out := each(x), *torch.autograd.grad(out.square().sum(), [*each.parameters()]))
        for each in (torch.export.export(layer, (x,)).module(), layer)
    ]
    torch.testing.assert_close(*results)
