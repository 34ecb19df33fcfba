import os

import pytest

from jitattn.aot.parallel_build import default_jobs

MEMINFO = "MemTotal: 999999999 kB\nMemFree: 1 kB\nMemAvailable: 999999999 kB\n"


@pytest.mark.parametrize(
    ("limits", "jobs"),
    [
        ({"memory.max": "max", "cpu.max": "max 100000"}, 64),
        ({"memory.max": 4 * 2**30}, 7),
        ({"memory.max": 2**20}, 1),
        ({"cpu.max": "250000 100000"}, 3),
        ({"slurm/memory.max": 2 * 2**30}, 3),
        ({"memory/memory.limit_in_bytes": 4 * 2**30, "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 7),
        ({"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000}, 2),
    ],
)
def test_jobs_follow_the_containers_limits(tmp_path, monkeypatch, limits, jobs):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    files = {f"sys/fs/cgroup/{name}": value for name, value in limits.items()}
    for name, value in (files | {"proc/meminfo": MEMINFO, "proc/self/cgroup": "0::/slurm/job7"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    assert default_jobs(tmp_path) == jobs


def test_jobs_can_be_set(host):
    code = """
        import threading
        mock, together, threads = compiler.compile_rendered, threading.Barrier(4, timeout=60), set()
        def compile_together(source):
            threads.add(threading.get_ident())
            together.wait()
            return mock(source)
        compiler.compile_rendered = compile_together
        jitattn.warmup("warmup.toml", arch=["sm_80", "sm_86"], jobs=4)
        report(len(threads))
    """
    report = host.run(code)
    assert (report["result"], report["compiled"]) == (4, 8)


def test_a_killed_compiler_is_reported_and_finished_kernels_are_kept(host):
    code = """
        import dataclasses
        from jitattn.compiler import triton
        from jitattn.aot import parallel_build
        mock, triton._WORKER = compiler.compile_rendered, Path("killed.py").absolute()
        def compile_or_die(source):
            dies = source.recipe.name == "tiny-d30-causal"
            return triton.compile_source(source.recipe, source.text, source.key) if dies else mock(source)
        compiler.compile_rendered = compile_or_die
        parallel_build.find_all(store.current(), [recipe(dim) for dim in range(40)], jobs=2)
    """
    (host.folder / "killed.py").write_text("import os; os.kill(os.getpid(), 9)")
    assert "the compiler was killed" in host.failure(code)
    assert len(host.kernel_files()) >= 30
    host.cli("cache verify")
