"""Many processes on one cache, with kills and a faulty file system."""

import signal

import pytest

from tests.store.host import finish, reported, wait_until


def test_sixteen_processes_compile_once_and_never_delete_the_lock(host):
    code = """
        removed = []
        sys.addaudithook(lambda event, arguments: event == "os.remove" and removed.append(str(arguments[0])))
        barrier("ready", 16)
        result = obtain()
        assert not [path for path in removed if path.endswith(".lock")]
        report(result)
    """
    reports = [reported(process) for process in [host.script(code, TINY_SECONDS=0.5) for _ in range(16)]]
    assert host.compiles() == ["tiny-d128-causal"]
    assert len({report["result"] for report in reports}) == 1
    assert sum(report["cache"] for report in reports) == 15
    assert [path.suffix for path in (host.cache / "locks").iterdir()] == [".lock"]


def test_different_kernels_build_at_the_same_time(host):
    code = """
        mock = compiler.compile_rendered
        for round in range(20):
            jitattn.configure(cache_dir=f"cache{round}")
            compiler.compile_rendered = lambda source: (barrier(f"inside{round}", 4), mock(source))[1]
            obtain(int(os.environ["DIM"]))
        report()
    """
    processes = [host.script(code, DIM=dim) for dim in (64, 96, 128, 256)]
    assert [(report["compiled"], report["warnings"]) for report in map(reported, processes)] == [(20, 0)] * 4


def test_threads_compile_once_and_share_one_object_even_with_no_cache(host):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        store.current()
        artifacts = list(ThreadPoolExecutor(8).map(lambda _: store.obtain(recipe()), range(8)))
        report(len(set(map(id, artifacts))))
    """
    report = host.run(code, TINY_SECONDS=0.2, JITATTN_CACHE_DIR="warmup.toml/cache")
    assert (report["result"], report["compiled"], report["warnings"]) == (1, 1, 1)


def test_a_waiter_takes_over_from_a_killed_holder(host):
    holder = host.script(TINY_SECONDS=100)
    wait_until(host.compiles)
    waiter = host.script("""
        sys.addaudithook(lambda event, _: event == "fcntl.flock" and Path("waiting").touch())
        report(obtain())
    """)
    wait_until((host.folder / "waiting").exists)
    holder.kill()
    report = reported(waiter)
    assert (report["compiled"], report["warnings"]) == (1, 0)
    assert host.run()["result"] == report["result"]


def test_a_stuck_holder_is_named(host):
    holder = host.script(TINY_SECONDS=100)
    wait_until(host.compiles)
    report = host.run("store.files.LOCK_SECONDS = 0.2; report(obtain())")
    assert f"process {holder.pid} on" in report["err"]
    assert report["compiled"] == 1


def test_a_stale_handle_in_the_lock_call_is_retried(host):
    code = """
        import fcntl
        flock, calls = fcntl.flock, []
        def stale_once(file, operation):
            if operation & fcntl.LOCK_EX and os.readlink(f"/proc/self/fd/{file}").endswith(".lock"):
                calls.append(operation)
                if len(calls) == 1:
                    raise OSError(errno.ESTALE, "Stale file handle")
            flock(file, operation)
        fcntl.flock = stale_once
        with store.files.locked(Path("one.lock")):
            report(len(calls))
    """
    assert host.run(code)["result"] > 1


def test_a_forked_child_inherits_no_held_lock(host):
    code = """
        import threading
        threading.Thread(target=obtain).start()
        wait_until(Path("journal").exists)
        if os.fork() == 0:
            obtain()
            os._exit(7)
        report(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert host.run(code, TINY_SECONDS=0.5)["result"] == 7
    assert len(host.compiles()) == 1


def test_a_file_system_that_lags_and_refuses_clean_up(host):
    code = """
        import filelock
        def busy(*arguments, **named):
            raise OSError(errno.EBUSY, "Device or resource busy")
        def absent(*arguments):
            raise FileNotFoundError(errno.ENOENT, "No such file")
        os.unlink, os.scandir = busy, absent
        report(obtain())
    """
    report = host.run(code)
    assert (report["compiled"], report["warnings"]) == (1, 0)
    assert host.run()["cache"] == 1


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_kill_while_publishing_leaves_nothing_that_is_read(host, step):
    finish(host.script(f"os.{step} = lambda *_: os.kill(os.getpid(), 9); obtain()"), -signal.SIGKILL)
    report = host.run()
    assert (report["compiled"], report["warnings"]) == (1, 0)
    host.cli("cache verify")


def test_ctrl_c_stops_a_warm_up_and_keeps_what_is_finished(host):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job's children would ignore it
    process = host.command("warmup --config warmup.toml --arch sm_80,sm_86,sm_89,sm_90a --jobs 1", TINY_SECONDS=0.3)
    signal.signal(signal.SIGINT, inherited)
    wait_until(lambda: len(host.compiles()) >= 2)
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in finish(process, 130).err
    assert 1 <= len(host.kernel_files()) < 16
    host.cli("cache verify")
