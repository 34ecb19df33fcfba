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
        backend = selected_backend.get_class()
        if reasons := backend.validate_configuration(**asked):
            raise ValueError(f"{selected_backend} is not valid for this configuration: {reasons}")
        return ".".join(backend.full_cls_name())

    @classmethod
    def check_and_update_config(cls, vllm_config):
        is_alone = vllm_config.parallel_config.world_size == 1
        vllm_config.parallel_config.distributed_executor_backend = "uni" if is_alone else "mp"
        vllm_config.parallel_config.worker_cls = "tests.integrations.servers.vllm_worker.Worker"
        vllm_config.scheduler_config.async_scheduling = False

    @classmethod
    def get_device_communicator_cls(cls):
        return "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"

    @classmethod
    def import_kernels(cls):
        pass


def write_latent(latent, rope, cache, slots, kv_cache_dtype, scale, skip_scale=False):
    """In place of `concat_and_cache_mla`, for sparse layers."""
    used, size = slots >= 0, cache.shape[1]
    keys = torch.cat((latent, rope), -1)
    if kv_cache_dtype == "fp8_ds_mla":
        groups = latent.float().unflatten(1, (4, 128))
        scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-9) / 448
        parts = (groups / scales).to(torch.float8_e4m3fn), scales, rope
        keys = torch.cat([part.flatten(1).contiguous().view(torch.uint8) for part in parts], 1)
    put(cache, (slots[used] // size, slots[used] % size), keys[: len(slots)][used])
