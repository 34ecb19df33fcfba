"""FlashMLA's sparse functions, against the reference. With `flash_mla` installed on a Hopper, so is that package."""

import importlib
import math
from dataclasses import replace

import pytest
import torch

from jitattn.compat import flash_mla
from tests.attention.test_sparse import V4, V32
from tests.support.sparse import SparseCase, draw, verify

MODULES = [
    pytest.param(("jitattn.compat.flash_mla", "cpu"), id="cpu"),
    pytest.param(("jitattn.compat.flash_mla", "cuda"), id="cuda", marks=pytest.mark.gpu),
    pytest.param(("flash_mla", "cuda"), id="theirs", marks=pytest.mark.gpu),
]


@pytest.fixture(params=MODULES)
def target(request):
    name, device = request.param
    return pytest.importorskip(name) if name == "flash_mla" else importlib.import_module(name), device


def as_they_need_it(case, device):
    """FlashMLA takes 64 or 128 heads, lists of whole blocks, no index but -1 outside the cache.

    It rounds a packed key's scales to bfloat16.
    """
    case = replace(case, heads=64, topk=256, extra_topk=case.extra_topk and 128, scale_dtype="bfloat16")
    arguments, wanted = draw(case, device)
    for prefix in ("", "extra_"):
        if (indices := arguments.get(f"{prefix}indices")) is not None:
            indices.masked_fill_((indices < 0) | (indices >= case.slots), -1)
            arguments[f"{prefix}kv"] = laid_out(arguments[f"{prefix}kv"], case)
    return arguments, wanted


def laid_out(cache, case):
    """Its prefill may read a slot beyond `topk_length`, so a 16-bit cache must hold no NaN."""
    if not case.packed:
        return cache.nan_to_num().contiguous()
    pages = cache.view(torch.uint8).flatten(1)
    stride = -(-pages.shape[1] // 576) * 576 if case.dim == 512 else pages.shape[1]  # as servers pad a page
    padded = torch.nn.functional.pad(pages, (0, stride - pages.shape[1]))
    return padded[:, : pages.shape[1]].view(cache.dtype).unflatten(1, cache.shape[1:])


def from_their_lse(lse):
    assert not (lse == -math.inf).any()
    return lse.masked_fill(lse == math.inf, -math.inf)


@pytest.mark.parametrize("case", [replace(V32, tokens=(3, 2)), replace(V4, lengths="request")], ids=str)
def test_sparse_decode(target, case):
    (module, device), (given, wanted) = target, as_they_need_it(case, target[1])
    out, lse = module.flash_mla_with_kvcache(
        given["q"], given["kv"], None, None, 512, *module.get_mla_metadata(), indices=given["indices"],
        attn_sink=given.get("sinks"), topk_length=given["topk_length"], extra_k_cache=given.get("extra_kv"),
        extra_indices_in_kvcache=given.get("extra_indices"), extra_topk_length=given.get("extra_topk_length"),
        use_legacy=True,
    )  # fmt: skip
    assert lse.shape == (3, 64, 2) and lse.device.type == device
    verify(case, (out, from_their_lse(lse).mT), wanted)


@pytest.mark.parametrize("log2", [None, True])
@pytest.mark.parametrize("dim", [576, 512])
def test_sparse_prefill(target, dim, log2):
    case = SparseCase(dim=dim, sinks=True, lengths="token", max_logits=True)
    (module, _), (given, wanted) = target, as_they_need_it(case, target[1])
    arguments = given["q"], given["kv"], given["indices"][:, None], dim**-0.5, 512, given["sinks"], given["topk_length"]
    out, max_logits, lse = module.flash_mla_sparse_fwd(*arguments, True, log2)
    unit = math.log(2) if log2 else 1
    verify(case, (out, from_their_lse(lse) * unit, max_logits * unit), wanted)
    bare, *statistics = module.flash_mla_sparse_fwd(*arguments, True, False)
    assert torch.equal(bare, out) and statistics == [None, None]


@pytest.mark.parametrize("keyword", [{"causal": True}, {"descale_k": torch.ones(1)}, {"kv_format": "V41"}], ids=str)
def test_what_does_not_go_with_indices(keyword):
    given, _ = draw(V4, "cpu")
    with pytest.raises(NotImplementedError, match=next(iter(keyword))[:7]):
        flash_mla.flash_mla_with_kvcache(
            given["q"], given["kv"], None, None, 512, None, indices=given["indices"], **keyword
        )
