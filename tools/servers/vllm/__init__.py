"""How vLLM is started and asked."""
