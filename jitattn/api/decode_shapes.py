"""Paged decode takes (batch, heads, dim). Its gate checks that too, even where the launcher does not load."""

from torch import Tensor


def one_token(name: str, tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} has type {type(tensor).__name__}, but must be a torch.Tensor.")
    if tensor.ndim != 3:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but must be (batch, heads, dim).")
    return tensor.unsqueeze(1)
