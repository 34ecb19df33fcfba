"""Importing this module registers `attn_implementation="jitattn"` with transformers."""

from jitattn.integrations.transformers.attention import attend
from jitattn.integrations.transformers.registering import install, register

__all__ = ["register"]

install("jitattn", attend)
