"""Several sequences in one row of a batch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Packing(NamedTuple):
    """The arguments of `flash_attn_varlen_func`, for tokens that are counted through all rows."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int | None = None
    max_seqlen_k: int | None = None

    def without_first_queries(self, dropped: int, kept: int) -> "Packing":
        """For rows that have lost their first `dropped` queries, and have `kept` left."""
        row, place = self.cu_seqlens_q // (dropped + kept), self.cu_seqlens_q % (dropped + kept)
        return self._replace(cu_seqlens_q=row * kept + (place - dropped).clamp_(min=0), max_seqlen_q=kept)


def packing_at(starts: Tensor, sequences: int) -> Packing | None:
    """`starts` is (batch, tokens), and true at the first token of each sequence. None if no row has a second."""
    rows, tokens = starts.shape
    if sequences == rows:
        return None
    offsets = _offsets(starts, sequences)
    return Packing(offsets, offsets, tokens, tokens)


def packing_in_a_graph(starts: Tensor) -> Packing:
    """An operator counts the sequences on the host. The graph never learns whether any row has a second."""
    offsets = _counted_offsets(starts)
    return Packing(offsets, offsets, starts.shape[1], starts.shape[1])


def _offsets(starts: Tensor, sequences: int) -> Tensor:
    numbers = torch.arange(1, sequences + 2, device=starts.device)  # `nonzero` would wait for the GPU
    return torch.searchsorted(starts.flatten().cumsum(0), numbers, out_int32=True)


@torch.library.custom_op("jitattn::sequence_offsets", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _counted_offsets(starts: Tensor) -> Tensor:
    return _offsets(starts, int(starts.sum()))


@_counted_offsets.register_fake
def _offsets_of_any_number(starts: Any) -> Any:
    """`new_dynamic_size` would break the graph, unless that is forbidden."""
    size = starts.fake_mode.shape_env.create_unbacked_symint()
    torch._check(size >= 2)  # type: ignore[no-untyped-call]
    return starts.new_empty(size, dtype=torch.int32)


def starts_by_ids(sequence_ids: Tensor) -> Tensor:
    return sequence_ids.diff(prepend=sequence_ids[:, :1] - 1) != 0


def starts_by_positions(positions: Tensor | None, rows: int, tokens: int, real: Tensor | None = None) -> Tensor | None:
    """A sequence starts at each of a row's least positions. A graph cannot count them, so it asserts there is one.

    `real` is a padding mask that the host has not read. Any padding in it rules packing out.
    """
    if positions is None or positions.shape[-2:] not in ((1, tokens), (rows, tokens)):
        return None
    if positions.shape[:-2] in ((3,), (4,)):  # M-RoPE: an image's tokens repeat a position on some axes, never on all
        positions = positions.amax(0)
    if positions.ndim != 2:
        return None
    starts = positions == positions.amin(1, keepdim=True)
    if torch.compiler.is_compiling() or (positions.is_cuda and torch.cuda.is_current_stream_capturing()):
        message = "position_ids restart in a compiled or captured model. Pass cu_seq_lens_q and cu_seq_lens_k too."
        restarts = starts[:, 1:].any()
        torch._assert_async(~(restarts if real is None else restarts & real.all()), message)
        return None
    return (starts | (torch.arange(tokens, device=positions.device) == 0)).expand(rows, -1)


def stated_packing(keywords: dict[str, Any], device: torch.device) -> Packing | None:
    """From the keywords that transformers has for FlashAttention."""
    queries, keys = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    if queries is None and keys is None:
        return None
    if queries is None or keys is None:
        raise ValueError("Only one of cu_seq_lens_q and cu_seq_lens_k is given. Pass both or neither.")
    # The bounds are optional, so one that is a tensor is not worth a wait.
    bounds = [keywords.get(name) for name in ("max_length_q", "max_length_k")]
    bounds = [None if isinstance(bound, Tensor) else bound for bound in bounds]
    return Packing(_moved(queries, device), _moved(keys, device), *bounds)


def _moved(offsets: Tensor, device: torch.device) -> Tensor:
    """A blocking copy from the host would wait for the GPU in every layer."""
    return offsets.to(device, torch.int32, non_blocking=device.type == "cuda")
