"""A platform on which vLLM's own engine, with its model runner for GPUs, runs on a CPU. It is a platform plugin.

vLLM's CPU platform ignores --attention-backend, and needs operators that its wheel for CUDA lacks. Here the flag counts
as it does under CUDA, torch stands in for the compiled operators, and Triton's kernels run in the interpreter.
"""

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability

from tests.support.memory import put


class Platform(CpuPlatform):
    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        asked = attn_selector_config._asdict() | {"device_capability": DeviceCapability(9, 0)}
        if reasons := selected_backend.get_class().validate_configuration(**asked):
            raise ValueError(f"{selected_backend} is not valid for this configuration: {reasons}")
        return selected_backend.get_path()

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.distributed_executor_backend = "uni"
        vllm_config.parallel_config.worker_cls = "tests.integrations.servers.vllm_worker.Worker"
        vllm_config.scheduler_config.async_scheduling = False

    @classmethod
    def import_kernels(cls):
        pass


def write_cache(key, value, key_cache, value_cache, slots, kind, k_scale, v_scale):
    """In place of `reshape_and_cache_flash`."""
    used, size = slots >= 0, key_cache.shape[1]
    for new, cache, scale in ((key, key_cache, k_scale), (value, value_cache, v_scale)):
        if kind == "fp8":
            new, cache = new.float() / scale, cache.view(torch.float8_e4m3fn)
        put(cache, (slots[used] // size, slots[used] % size), new[: len(slots)][used])
