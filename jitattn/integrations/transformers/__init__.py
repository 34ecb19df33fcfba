"""Importing this module registers `attn_implementation="jitattn"` with transformers."""

from transformers import AttentionInterface, AttentionMaskInterface

from jitattn.integrations.transformers.attention import attend
from jitattn.integrations.transformers.masks import make_mask

__all__: list[str] = []

AttentionInterface.register("jitattn", attend)
AttentionMaskInterface.register("jitattn", make_mask)
