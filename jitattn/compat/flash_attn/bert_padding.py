"""Between a padded batch and packed tokens."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input[indices]


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Returns the tokens that either mask marks, their indices, `cu_seqlens`, `max_seqlen` and `seqused`.

    It waits for the GPU, as the number of tokens is a shape.
    """
    kept = attention_mask if unused_mask is None else attention_mask + unused_mask
    lengths, indices = kept.sum(-1, dtype=torch.int32), kept.flatten().nonzero().flatten()
    offsets, used = pad(lengths.cumsum(0, dtype=torch.int32), (1, 0)), attention_mask.sum(-1, dtype=torch.int32)
    return hidden_states.flatten(0, 1)[indices], indices, offsets, int(lengths.max()), used


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Puts the tokens back, among zeros."""
    return torch.unflatten(index_put_first_axis(hidden_states, indices, batch * seqlen), 0, (batch, seqlen))
