"""What a running server is asked, and what it must answer."""

import contextlib
import copy
import json
import os
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from dataclasses import replace
from pathlib import Path

import torch
import transformers

import jitattn
from jitattn.aot import build_list
from jitattn.compiler import key_of
from tests.integrations.models import under

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Two batches. The second finds the start of its prompt in the cache.
PROMPTS = ([[*range(3, 60)], [9, 8, 7, 6, 5], [*range(90, 70, -1)]], [[*range(3, 55), 4, 4]])
PATIENCE = 900  # seconds

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@torch.no_grad()
def assert_as_exact_as_eager(model, prompt, tokens, got):
    """`got` is (tokens, vocabulary): the log-probabilities from which each token was drawn."""
    ids, model = torch.tensor([[*prompt, *tokens[:-1]]]), under("eager", model)
    eager, exact = (
        each(ids).logits[0, -len(tokens) :].float().log_softmax(-1) for each in (model, copy.deepcopy(model).float())
    )
    assert (got - exact).abs().mean() <= 2 * (eager - exact).abs().mean()


def assert_attends_within(pieces, out, q, k, v, scale):
    """For a tower's packed tokens. P and the result are rounded to bfloat16, and tokens of no piece get 0."""
    want, size = torch.zeros(2, *out.shape)
    for own in (slice(*each) for each in pieces):
        weights = (torch.einsum("qhd,khd->hqk", q[own].float(), k[own].float()) * scale).softmax(-1)
        want[own], size[own] = (torch.einsum("hqk,khd->qhd", weights, each.float()) for each in (v[own], v[own].abs()))
    assert ((out - want).abs() <= 2 * 2**-8 * size).all()


def kernels_of(config, **options):
    return {each["key"] for each in jitattn.warmup(config, arch="sm_90a", dry_run=True, **options)["kernels"]}


def kernels_of_entries(entries):
    return set(map(key_of, build_list.recipes(replace(entry, arch=("sm_90a",)) for entry in entries)))


def assert_serves_eager_s_text(command, ready):
    prompts = ["The capital of France is", "One, two, three, four, five,"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, attn_implementation="eager", dtype="float32")
    want = []
    for prompt in prompts:
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        want.append(tokenizer.decode(model.generate(ids, max_new_tokens=4, do_sample=False)[0, ids.shape[1] :]))

    with running(command, ready) as address:
        asked = {"model": PRETRAINED, "prompt": prompts, "max_tokens": 4, "temperature": 0}
        assert [choice["text"] for choice in post(f"{address}/v1/completions", asked)["choices"]] == want


def post(url, body):
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with _direct.open(request, timeout=PATIENCE) as response:
        return json.load(response)


@contextlib.contextmanager
def running(command, ready, covered_by=None):
    """Gives the server's address, once it answers at the path `ready`. Its calls must need only the given kernels."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address, deadline = f"http://127.0.0.1:{port}", time.monotonic() + PATIENCE
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryDirectory() as folder:
        record = Path(folder, "calls.toml")
        environment = os.environ | {"JITATTN_RECORD": str(record)}
        with subprocess.Popen(command, env=environment, start_new_session=True) as server:
            try:
                while not _answers(f"{address}{ready}"):
                    assert server.poll() is None, "the server has ended"
                    assert time.monotonic() < deadline, "the server has not started"
                    time.sleep(1)
                yield address
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(server.pid, signal.SIGKILL)
        assert "[[layer]]" in record.read_text(), "the server has not called jitattn"
        assert covered_by is None or kernels_of(record) <= covered_by


def _answers(url):
    try:
        with _direct.open(url):
            return True
    except OSError:
        return False
