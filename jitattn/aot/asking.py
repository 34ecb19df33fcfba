"""Asking a model library for layers, in a child process: it is kept off the network, and does the slow imports."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from jitattn.core import config_files
from jitattn.core.config_files import Table
from jitattn.core.errors import InputError, JitAttnError

WRITE_IT = "Describe its layers in a warm-up file, or let JITATTN_RECORD write one during a run."

_SCRIPTS = {"transformers": "model_layers.py", "diffusers": "diffusion_layers.py"}
_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "USE_HUB_KERNELS": "0",
    "CUDA_VISIBLE_DEVICES": "",
    "DIFFUSERS_ATTN_BACKEND": "native",
}
_MAX_DEPTH = 1000
_SECONDS = 300


def check_depth(config: Table, origin: str) -> None:
    """The library would build every layer, and every expert in it."""
    for key, value in config.items():
        if isinstance(value, dict):
            check_depth(value, origin)
        elif re.search(r"(^|_)(n_layer|layers|depth)$", key) and isinstance(value, int) and value > _MAX_DEPTH:
            raise InputError(f"{origin}: {key} is {config_files.brief(value)}, over the limit of {_MAX_DEPTH} layers.")


def ask(library: str, questions: list[Table]) -> list[Table]:
    command = [sys.executable, "-P", str(Path(__file__).with_name(_SCRIPTS[library]))]
    try:
        child = subprocess.run(
            command,
            input=json.dumps(questions),
            env=os.environ | _ENVIRONMENT,
            capture_output=True,
            text=True,
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise JitAttnError(f"{library} did not describe the model in {_SECONDS} s. {WRITE_IT}") from None
    if child.returncode:
        cause = child.stderr.strip().rpartition("\n")[2] or f"it ended with status {child.returncode}"
        raise JitAttnError(f"{library} failed ({cause}). Run `pip install -U {library}`.")
    answers: list[Table] = json.loads(child.stdout)
    return answers
