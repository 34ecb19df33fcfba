"""Checks that need a server's package. test_plugins.py runs each file in that server's own environment."""


def vllm_s_platform():
    """An entry point, which vLLM calls before its platforms can be imported."""
    return "tests.integrations.servers.vllm_on_cpu.Platform"
