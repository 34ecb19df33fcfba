"""A server in a process of its own, asked over HTTP on loopback."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from http.client import HTTPResponse
from typing import Any

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_addresses: list[str] = []


def serve(module: list[str], arguments: dict[str, Any], environment: dict[str, str], ready: str) -> None:
    """Returns once the server answers at the path `ready`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", *module]
    for name, value in (arguments | {"host": "127.0.0.1", "port": port}).items():
        text = json.dumps(value) if isinstance(value, dict) else str(value)
        command += [f"--{name.replace('_', '-')}", *([] if value is True else [text])]
    server = subprocess.Popen(command, env=os.environ | environment)
    _addresses.append(f"http://127.0.0.1:{port}")
    while server.poll() is None:
        try:
            ask(ready)
            return
        except OSError:
            time.sleep(0.5)
    raise RuntimeError("the server has ended")


def reply(path: str, body: dict[str, Any] | None = None) -> HTTPResponse:
    data = None if body is None else json.dumps(body).encode()
    return _direct.open(urllib.request.Request(_addresses[0] + path, data, {"Content-Type": "application/json"}))


def ask(path: str, body: dict[str, Any] | None = None) -> bytes:
    with reply(path, body) as opened:
        return opened.read()
