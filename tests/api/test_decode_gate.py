import os

import pytest
import torch

import jitattn
from tests.support.small_calls import ints, misaligned, paged, randn

CACHE = randn(9, 4, 2, 64)
TENSORS = {
    "query": randn(2, 4, 64),
    "key_cache": CACHE,
    "value_cache": -CACHE,
    "block_table": ints((3, 1, 8, 0), (2, 7, 5, 4)),
    "seq_lens": ints(5, 9),
}
STEP = TENSORS | {
    "max_query_len": 1,
    "max_seq_len": 16,
    "dcp_world_size": 1,
    "use_cascade": False,
    "alibi_slopes": None,
    "sliding_window": None,
}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"sliding_window": (-1, -1)},
        {"sliding_window": [-1, -1]},
        {"query": misaligned(TENSORS["query"])},
        dict(zip(("key_cache", "value_cache"), torch.stack((CACHE, -CACHE), 1).unbind(1), strict=True)),
    ],
    ids=lambda changes: str([*changes]),
)
def test_a_step_that_the_gate_accepts_is_computed(changes):
    assert jitattn.can_use_paged_decode(**STEP | changes) is True
    tensors, out = [(TENSORS | changes)[name] for name in TENSORS], torch.empty(2, 4, 64, dtype=torch.bfloat16)
    jitattn.prewarm_paged_decode(tensors[0], 16)
    assert jitattn.paged_decode(*tensors, out, scale=0.3, max_seq_len=9) is out
    assert torch.equal(out, paged(q=TENSORS["query"][:, None], softmax_scale=0.3)()[:, 0])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_query_len", 2),
        ("max_seq_len", 0),
        ("max_seq_len", 17),
        ("max_seq_len", None),
        ("dcp_world_size", 2),
        ("use_cascade", True),
        ("alibi_slopes", torch.ones(4)),
        ("sliding_window", (127, 0)),
        ("sliding_window", 128),
        ("output_scale", torch.ones(1)),
        ("output_block_scale", torch.ones(1)),
        ("query", randn(2, 1, 4, 64)),
        ("query", randn(2, 3, 64)),
        ("query", None),
        ("key_cache", CACHE.half()),
        ("key_cache", misaligned(CACHE)),
        ("key_cache", CACHE[0]),
        ("value_cache", CACHE[:8]),
        ("value_cache", CACHE.to("meta")),
        ("block_table", None),
        ("block_table", TENSORS["block_table"][:1]),
        ("block_table", TENSORS["block_table"].long()),
        ("seq_lens", None),
        ("seq_lens", ints(5, 9, 1)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_argument(name, value):
    assert jitattn.can_use_paged_decode(**STEP)
    assert jitattn.can_use_paged_decode(**STEP | {name: value}) is False
    assert jitattn.paged_decode_refusal(**STEP | {name: value}).startswith(name)


def test_a_forced_backend_that_cannot_decode_closes_the_gate():
    assert jitattn.can_use_paged_decode(**STEP)
    jitattn.configure(backend="cuda")
    assert "not an NVIDIA GPU" in jitattn.paged_decode_refusal(**STEP)


@pytest.mark.parametrize(
    ("words", "enabled", "required"),
    [
        (["", "1", "True", "yes", "ON"], True, False),
        (["Required"], True, True),
        (["0", "false", "no", "Off", "disabled", "disable"], False, False),
    ],
)
def test_the_switch_is_read_at_every_call(words, enabled, required):
    for word in words:
        os.environ["JITATTN_PAGED_DECODE"] = word
        assert (jitattn.paged_decode_enabled(), jitattn.paged_decode_required()) == (enabled, required)
        assert jitattn.can_use_paged_decode(**STEP) is enabled
        assert jitattn.can_use_paged_decode(**STEP | {"max_query_len": 7}) is False


def test_an_unknown_switch_is_an_error():
    os.environ["JITATTN_PAGED_DECODE"] = "maybe"
    with pytest.raises(ValueError, match="JITATTN_PAGED_DECODE is 'maybe'"):
        jitattn.can_use_paged_decode(**STEP)


def test_bad_arguments_of_decode_and_prewarm():
    with pytest.raises(TypeError, match="out has type NoneType"):
        jitattn.paged_decode(*TENSORS.values(), None, scale=0.3, max_seq_len=9)
    with pytest.raises(TypeError, match=r"^scale is a tensor"):
        jitattn.paged_decode(*TENSORS.values(), randn(2, 4, 64), scale=torch.ones(()), max_seq_len=9)
    with pytest.raises(ValueError, match="query has shape"):
        jitattn.prewarm_paged_decode(CACHE, 16)
    with pytest.raises(ValueError, match="max_seq_len is -1"):
        jitattn.prewarm_paged_decode(TENSORS["query"], -1)


def test_scheduler_metadata_fits_a_servers_buffer_and_changes_nothing():
    metadata = jitattn.get_scheduler_metadata(2, 3, 16, 4, 2, 64, TENSORS["seq_lens"], page_size=4, causal=True)
    assert (metadata.dtype, metadata.ndim) == (torch.int32, 1)
    assert len(metadata) <= 3
    assert torch.equal(paged(scheduler_metadata=metadata)(), paged()())
