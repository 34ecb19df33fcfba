"""How often the adapter reads a tensor on the host. On a GPU each such read is a wait."""

import contextlib
import inspect
from itertools import product

import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from jitattn.integrations.transformers import attention, masks, paged, register
from tests.integrations.models import (
    BATCHES,
    CHUNKED,
    DECODERS,
    POSITIONS,
    bart,
    batch,
    batched,
    decoder,
    generated,
    modernbert,
    prompts_of,
    under,
)

pytestmark = pytest.mark.usefixtures("no_gradients")


@contextlib.contextmanager
def host_reads():
    """Leaves out those of transformers itself, and of the torch backend, which reads only what is on a CPU."""
    reads = []

    def note(what):
        frame = inspect.currentframe()
        while frame and not frame.f_globals["__name__"].startswith("jitattn."):
            frame = frame.f_back
        if frame and frame.f_globals["__name__"].startswith("jitattn.integrations."):
            reads.append(f"{what} in {frame.f_code.co_name}")

    class Copies(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("tolist", "numpy", "cpu"):
                note(function.__name__)
            return function(*args, **kwargs or {})

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.aten.index.Tensor:
                reads_data = any(index is not None and index.dtype == torch.bool for index in args[1])
            else:
                reads_data = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}
            if reads_data:
                note(operator)
            return operator(*args, **kwargs or {})

    with Copies(), Operators():
        yield reads


def test_each_way_to_read_is_counted():
    source = "x.tolist(), x[0].item(), bool(x[0]), int(x[0]), x.nonzero(), x[x > 0], x[x], x + 1"
    with host_reads() as reads:
        eval(source, {"__name__": "jitattn.integrations.example", "x": torch.arange(3)})
    assert len(reads) == 6


@pytest.mark.parametrize(("family", "cache"), [*product(DECODERS, ("dynamic", "static")), ("llama4_text", "dynamic")])
def test_each_step_of_generation_reads_once(family, cache):
    model = decoder(family, **CHUNKED if family == "llama4_text" else {})
    with host_reads() as reads:
        generated(model, batch(*BATCHES["left"]), tokens=3, cache_implementation=cache)
    assert len(reads) == 3, reads


@pytest.mark.parametrize("hooks", [False, True])
@pytest.mark.parametrize(
    ("inputs", "count"),
    [
        (batch("x" * 14, "..xxxxxxxxxx.."), 1),
        (batch("x" * 14, "xx..xxxxxxxxxx"), 1),
        (batch("..xxxxxxxxxxxx"), 1),
        (batch("x" * 14), 2),
        ({}, 1),
        ({"position_ids": POSITIONS}, 1),
        ({"position_ids": POSITIONS, "use_cache": False}, 1),
        (dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 9, 14])), 0),
        (batch("x") | {"attention_mask": None}, 0),
    ],
    ids=[
        "padded",
        "gaps",
        "one_padded_row",
        "one_row_of_ones",
        "no_mask",
        "packed",
        "packed_without_cache",
        "offsets",
        "one_token",
    ],
)
def test_a_pass_with_two_kinds_of_mask(inputs, count, hooks):
    model = decoder("gemma2", num_hidden_layers=4)
    if hooks:
        register("strided", mask_mod=lambda b, h, q_idx, kv_idx: (q_idx - kv_idx) % 2 == 0)
        under("strided", model)
    with host_reads() as reads:
        model(**{"input_ids": batch("x" * 14)["input_ids"]} | inputs)
    assert len(reads) == count, reads


@pytest.mark.parametrize("kinds", ["full_attention", "sliding_attention"])
def test_a_mask_that_no_layer_uses_costs_no_read(kinds):
    model = decoder("gemma2", layer_types=[kinds] * 2)
    with host_reads() as reads:
        for _ in range(2):
            model(**batch(*BATCHES["left"]))
    assert len(reads) == 2, reads


def test_an_encoder_with_two_kinds_of_mask():
    model = modernbert()
    with host_reads() as reads:
        model(**batch(*BATCHES["right"]))
    assert len(reads) == 1, reads


def test_an_encoder_reads_once_and_so_does_its_decoder():
    model, targets = bart(), {f"decoder_{name}": tensor for name, tensor in batch("xxxx", "xx..", "x...").items()}
    with host_reads() as reads:
        model(**batch(*BATCHES["right"]), **targets)
    assert len(reads) == 2, reads


@pytest.mark.parametrize(("queries", "count"), [(1, 0), (4, 0), (20, 1)])
def test_an_overlay_is_read_only_for_many_queries(queries, count):
    x, real = torch.randn(2, 1, 20, 16), batch("x" * 20, "..xx..xxxxxxxxxxxxxx")["attention_mask"].bool()
    sizes = {"batch_size": 2, "q_length": queries, "q_offset": 20 - queries, "kv_length": 20}
    with host_reads() as reads:
        mask = masks.make_mask(**sizes, attention_mask=real, mask_function=lambda b, h, i, j: j <= i + 1)
        for given in (mask, mask, torch.zeros(queries, 20)):
            attention.attend(None, x[:, :, -queries:], x, x, given, position_bias=x[:, :, -queries:, :1])
    assert len(reads) == count, reads


def test_continuous_batching_reads_nothing(monkeypatch):
    counts, attend = [], paged.attend

    def counted(*arguments):  # a mode holds for one thread, and the batches run in another
        with host_reads() as reads:
            out = attend(*arguments)
        counts.append(len(reads))
        return out

    monkeypatch.setattr(paged, "attend", counted)
    batched(decoder("llama", num_hidden_layers=1), prompts_of(14, shared=0), tokens=2)
    assert set(counts) == {0}


def test_masks_that_are_read_together_keep_their_own_answers():
    config, x = transformers.BartConfig(), torch.randn(1, 1, 4, 16)  # its masks queue until a layer needs one
    paddings = [torch.tensor([[0, 1, 1, 1]]), None, torch.tensor([[0, 0, 1, 1]]), None]
    positions = [None, torch.tensor([[0, 1, 0, 1]]), None, torch.tensor([[0, 1, 2, 0]])]
    sizes = {"batch_size": 1, "q_length": 4, "kv_length": 4, "config": config}
    made = [masks.make_mask(**sizes, attention_mask=padding) for padding in paddings]
    for index, first_key in ((1, 2), (0, 1), (3, 3), (2, 2)):
        out, _ = attention.attend(None, x, x, x, made[index], position_ids=positions[index])
        seen = x[:, :, first_key:]
        assert_close(out[:, -1], torch.nn.functional.scaled_dot_product_attention(x, seen, seen)[:, :, -1])
