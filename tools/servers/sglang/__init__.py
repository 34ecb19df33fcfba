"""How SGLang is started and asked."""
