"""A host for real processes: its own folder, home and cache, and no network but a loopback hub."""

import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
TINY = Path(__file__).with_name("tiny")
WARMUP_FILE = 'arch = "sm_90a"\n[[layer]]\nheads = 32\nkv_heads = 8\nhead_dim = 128\n'  # four tiny kernels

PRELUDE = """
import errno, hashlib, json, os, sys, time
from pathlib import Path
import jitattn
from jitattn import compiler, store
from jitattn.core import devices

devices.driver_cuda_major = lambda: int(os.environ.get("DRIVER", 0)) or None

def obtain(*arguments, **named):
    artifact = store.obtain(recipe(*arguments, **named))
    return artifact.compiler + " " + hashlib.sha256(artifact.binary).hexdigest()

def report(result=None):
    print(json.dumps({"result": result, **jitattn.stats()}))

def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)

def barrier(name, count):
    Path(f"{name}-{os.getpid()}").touch()
    wait_until(lambda: len(list(Path().glob(f"{name}-*"))) >= count)
"""


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def finish(process, status=0):
    """The ended process, with `out` and `err`."""
    process.out, process.err = process.communicate(timeout=280)
    assert process.returncode == status, process.out + process.err
    return process


def reported(process):
    done = finish(process)
    return json.loads(done.out.splitlines()[-1]) | {"warnings": done.err.count("jitattn warning:"), "err": done.err}


class Host:
    def __init__(self, folder, tiny=True):
        self.folder, self.cache, self.started = folder, folder / "cache", []
        (folder / "warmup.toml").write_text(WARMUP_FILE)
        inherited = ("PATH", "LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES", "PYTHONPATH")
        self.variables = {name: os.environ[name] for name in inherited if name in os.environ} | {
            "HOME": folder / "home",
            "HF_HUB_OFFLINE": 1,
            "JITATTN_CACHE_DIR": self.cache,
            "TINY_JOURNAL": folder / "journal",
        }
        if tiny:
            self.variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(TINY), os.environ.get("PYTHONPATH")]))

    def start(self, *command, **variables):
        environment = {name: str(value) for name, value in (self.variables | variables).items() if value is not None}
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self.started.append(subprocess.Popen(list(map(str, command)), cwd=self.folder, env=environment, **pipes))
        return self.started[-1]

    def script(self, code="report(obtain())", **variables):
        return self.start(sys.executable, "-c", PRELUDE + textwrap.dedent(code), **variables)

    def run(self, code="report(obtain())", **variables):
        return reported(self.script(code, **variables))

    def failure(self, code="obtain()", **variables):
        """The message of the JitAttnError that the code raises."""
        guarded = (
            f"try:\n{textwrap.indent(textwrap.dedent(code), ' ')}\nexcept jitattn.JitAttnError as e: report(str(e))"
        )
        return self.run(guarded, **variables)["result"]

    def command(self, arguments, **variables):
        return self.start(sys.executable, "-m", "jitattn", *arguments.split(), **variables)

    def cli(self, arguments, status=0, **variables):
        done = finish(self.command(arguments, **variables), status)
        assert "Traceback" not in done.err
        return done

    def json(self, arguments, **variables):
        return json.loads(self.cli(f"{arguments} --json", **variables).out)

    def compiles(self):
        journal = self.folder / "journal"
        return journal.read_text().split() if journal.exists() else []

    def kernel_files(self):
        return sorted(path for path in self.cache.glob("kernels/*/*/*"))

    def close(self):
        for process in self.started:
            if process.poll() is None:
                process.kill()
                process.communicate()
