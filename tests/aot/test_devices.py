import shutil
import subprocess

import pytest

NO_ARCH = "heads = 8\nkv_heads = 8\nhead_dim = 64"

# A driver for CUDA 12.8 with two H100s and an A100.
DRIVER = """
extern "C" {
int started = 0;
int cuInit(unsigned) { started = 1; return 0; }
int cuDriverGetVersion(int* version) { *version = 12080; return 0; }
int cuDeviceGetCount(int* count) { *count = 3; return started ? 0 : 3; }
int cuDeviceGetAttribute(int* value, int which, int device) { *value = which == 75 ? 9 - device / 2 : 0; return 0; }
}
"""


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler for the stand-in driver")
def test_finding_the_gpus_does_not_start_the_driver_so_a_fork_still_can(host):
    build = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", host.folder / "libcuda.so.1"]
    subprocess.run(build, input=DRIVER, text=True, check=True)
    (host.folder / "w.toml").write_text(NO_ARCH)
    code = """
        import ctypes, importlib
        importlib.reload(devices)  # without the tests' own stand-in
        archs = sorted({kernel["arch"] for kernel in jitattn.warmup("w.toml", dry_run=True)["kernels"]})
        started = ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "started").value
        report([archs, devices.driver_cuda_major(), started])
    """
    assert host.run(code, LD_LIBRARY_PATH=host.folder)["result"] == [["sm_80", "sm_90a"], 12, 0]


@pytest.mark.gpu
def test_a_child_forked_after_reading_a_config_can_call(real_host):
    (real_host.folder / "w.toml").write_text(NO_ARCH)
    code = """
        import torch
        assert jitattn.warmup("w.toml", dry_run=True)["kernels"]
        assert not torch.cuda.is_initialized()
        if os.fork() == 0:
            q = torch.ones(1, 200, 8, 64, dtype=torch.bfloat16, device="cuda")
            os._exit(7 if jitattn.flash_attn_func(q, q, q).eq(1).all() else 1)
        report(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert real_host.run(code)["result"] == 7
