"""A process that holds one engine, and runs the functions that it is sent."""

import contextlib
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

# The servers would otherwise report their use, and listen on the network.
ON_THIS_HOST = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
ON_THIS_HOST |= {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


class EngineError(Exception):
    pass


def _serve(connection: Connection, log: Path, environment: dict[str, str]) -> None:
    os.setpgrp()
    os.environ.update(ON_THIS_HOST | {"HF_HUB_OFFLINE": "1"} | environment)
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    with contextlib.suppress(EOFError):
        while True:
            function, arguments = connection.recv()
            try:
                connection.send(function(*arguments))
            except Exception as error:
                traceback.print_exc()
                connection.send(EngineError(f"{error!r:.300} (see {log})"))
    os.killpg(0, signal.SIGKILL)  # the parent has gone


class Process:
    def __init__(self, log: Path, environment: dict[str, str], deadline: float) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, log, environment))
        self._log, self._deadline = log, deadline
        self._process.start()
        theirs.close()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            self._connection.send((function, arguments))
            if not self._connection.poll(max(self._deadline - time.monotonic(), 0)):
                raise EngineError(f"out of time (see {self._log})")
            result = self._connection.recv()
        except (EOFError, OSError):
            raise EngineError(f"its process has ended (see {self._log})") from None
        if isinstance(result, EngineError):
            raise result
        return result

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()  # it may have no group yet
        self._process.join()
