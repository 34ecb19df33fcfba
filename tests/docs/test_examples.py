"""Runs each page's examples in order: in this process if all are Python, and otherwise on a host of their own."""

import json
import os
import re
import shutil
import sys
import types
from pathlib import Path

import pytest

from tests.docs.pages import PAGES, examples
from tests.store.host import ROOT, finish

TRANSFORMERS = "docs/transformers.md"
IN_PYTHON = [page for page in PAGES if {language for language, _ in examples(page)} == {"python"}]
ON_A_HOST = [page for page in PAGES if examples(page) and page not in IN_PYTHON]


def run_python(page, monkeypatch):
    monkeypatch.setitem(sys.modules, "page", module := types.ModuleType("page"))  # where Dynamo looks up its globals
    exec(compile("\n".join(text for _, text in examples(page)), page, "exec"), vars(module))
    return module


@pytest.mark.parametrize("page", [page for page in IN_PYTHON if page != TRANSFORMERS])
@pytest.mark.parametrize("where", ["anywhere", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_python(page, where, monkeypatch):
    """They take a GPU if there is one, so `pytest -m gpu` should pick them too."""
    run_python(page, monkeypatch)


def test_transformers(monkeypatch):
    """With a small random model in place of the download."""
    import torch
    import transformers

    from tests.integrations.models import CLOSE, batch, decoder, under
    from tests.integrations.variant import alone

    monkeypatch.setattr(
        transformers.AutoModelForCausalLM,
        "from_pretrained",
        lambda _, attn_implementation, dtype: under(attn_implementation, decoder("llama")),
    )
    page, ids = run_python(TRANSFORMERS, monkeypatch), batch("x" * 9)["input_ids"]
    with torch.no_grad():
        got = page.model(ids).logits[0]
        expected = alone(page.model, {"score_mod": page.alibi, "mask_mod": page.dilated}, ids[0], 0)
        torch.testing.assert_close(got, expected, **CLOSE)
        assert not torch.allclose(got, under("jitattn", page.model)(ids).logits[0], **CLOSE)


def run_dockerfile(host, text):
    """The steps that are jitattn's, in the host's folder."""
    variables = dict(pair.split("=") for line in re.findall(r"^ENV (.*)", text, re.M) for pair in line.split())
    (build,) = re.findall(r"^RUN (.*jitattn bundle.*)", text, re.M)
    shutil.copy(host.folder / "examples/serve.py", host.folder)
    finish(host.start("bash", "-ec", build))
    finish(host.start(*json.loads(re.search(r"^CMD (.*)", text, re.M)[1]), **variables))
    assert host.run(JITATTN_CACHE_DIR="empty", **variables)["cache"] == 1


@pytest.mark.parametrize("page", ON_A_HOST)
def test_on_a_host(host, hub, page):
    """With tiny kernels and a loopback hub."""
    host.variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    host.variables |= {"CUDA_VISIBLE_DEVICES": "", "TMPDIR": host.folder}  # the tiny kernels compute nothing
    shutil.copytree(ROOT / "examples", host.folder / "examples")
    (host.folder / "Llama-3.1-8B").mkdir()
    shutil.copy(ROOT / "tests/aot/configs/llama-3.1-8b.json", host.folder / "Llama-3.1-8B/config.json")
    for language, text in examples(page):
        if language == "toml":
            (host.folder / "example.toml").write_text(text)
            assert host.json("warmup --config example.toml --dry-run")["kernels"]
        elif language == "dockerfile":
            run_dockerfile(host, text)
        else:
            finish(host.start(*{"sh": ("bash", "-ec"), "python": (sys.executable, "-c")}[language], text))
