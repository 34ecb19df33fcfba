"""The worker of the platform in vllm_on_cpu.py. It is imported in the engine's process, and replaces the operators."""

import torch
from vllm import _custom_ops
from vllm.model_executor.layers import utils
from vllm.v1.worker.cpu_worker import CPUWorker

from tests.integrations.servers.vllm_on_cpu import write_cache


def plain_linear(layer, remove_weight):
    layer.cpu_linear = torch.nn.functional.linear


class Worker(CPUWorker):
    def __init__(self, *arguments, **keywords):
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        _custom_ops.reshape_and_cache_flash = write_cache
        utils.dispatch_cpu_unquantized_gemm = plain_linear
        super().__init__(*arguments, **keywords)
