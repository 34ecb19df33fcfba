"""Runs the examples of the operator's pages, with tiny kernels and a loopback hub."""

import dataclasses
import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import typer

from jitattn.aot import file_values
from jitattn.cli.app import app
from jitattn.core import settings
from tests.store.host import ROOT, finish


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def run_dockerfile(host, text):
    """The steps that are jitattn's, in the host's folder."""
    variables = dict(pair.split("=") for line in re.findall(r"^ENV (.*)", text, re.M) for pair in line.split())
    (build,) = re.findall(r"^RUN (.*jitattn bundle.*)", text, re.M)
    shutil.copy(host.folder / "examples/serve.py", host.folder)
    finish(host.start("bash", "-ec", build))
    finish(host.start(*json.loads(re.search(r"^CMD (.*)", text, re.M)[1]), **variables))
    assert host.run(JITATTN_CACHE_DIR="empty", **variables)["cache"] == 1


@pytest.mark.parametrize("name", ["first-call", "warmup", "air-gap", "commands", "settings", "formats"])
def test_examples(host, hub, name):
    host.variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    host.variables |= {"CUDA_VISIBLE_DEVICES": "", "TMPDIR": host.folder}  # the tiny kernels compute nothing
    shutil.copytree(ROOT / "examples", host.folder / "examples")
    (host.folder / "Llama-3.1-8B").mkdir()
    shutil.copy(ROOT / "tests/aot/configs/llama-3.1-8b.json", host.folder / "Llama-3.1-8B/config.json")
    examples = re.findall(r"^```(\w+)\n(.*?)^```", page(name), re.M | re.S)
    assert examples
    for language, text in examples:
        if language == "toml":
            (host.folder / "example.toml").write_text(text)
            assert host.json("warmup --config example.toml --dry-run")["kernels"]
        elif language == "dockerfile":
            run_dockerfile(host, text)
        else:
            finish(host.start(*{"sh": ("bash", "-ec"), "python": (sys.executable, "-c")}[language], text))


def commands(group, prefix):
    for name, command in group.commands.items():
        yield from (
            commands(command, f"{prefix} {name}") if hasattr(command, "commands") else [(f"{prefix} {name}", command)]
        )


def test_the_references_are_complete():
    for name, command in commands(typer.main.get_command(app), "jitattn"):
        options = [option for parameter in command.params for option in parameter.opts if option.startswith("--")]
        assert [word for word in (name, *options) if word not in page("commands")] == []
    for field in dataclasses.fields(settings.Settings):
        assert f"`JITATTN_{field.name.upper()}`" in page("settings")
    assert [key for key in file_values.PARSERS if f"`{key}`" not in page("formats")] == []
