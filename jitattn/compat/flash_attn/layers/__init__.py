"""Of FlashAttention-2's layers, the one function that model code takes along with attention."""
