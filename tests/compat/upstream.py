"""The source of the libraries that jitattn.compat stands in for, at pinned versions. It is read, and never run."""

import ast
import inspect
import os
import subprocess
import sys
import tarfile
import zipfile

import filelock

from tests.store.host import ROOT

FOLDER = ROOT / "build/upstream"


def _archive(requirement):
    folder = FOLDER / requirement.replace("==", "-")
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{folder}.lock"):
        if not any(folder.iterdir()):
            # pip runs the setup.py of a source distribution, and FlashAttention's needs torch but not nvcc for that.
            download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-build-isolation"]
            environment = os.environ | {"FLASH_ATTENTION_SKIP_CUDA_BUILD": "TRUE"}
            subprocess.run([*download, "--dest", folder, requirement], env=environment, check=True)
    return next(folder.iterdir())


def source(requirement, path):
    archive = _archive(requirement)
    if archive.suffix == ".whl":
        return ast.parse(zipfile.Path(archive, path).read_text(encoding="utf-8"))
    with tarfile.open(archive) as files:
        return ast.parse(next(files.extractfile(each).read() for each in files if each.name.partition("/")[2] == path))


def definition(tree, name):
    """Of `function` or `Class.method`. The last one counts, as overloads come before it."""
    for part in name.split("."):
        *_, tree = (node for node in tree.body if getattr(node, "name", None) == part)
    return tree


def their_parameters(function):
    """The positional ones in their order, and the keyword-only ones, each with its default as source text or None."""
    arguments = function.args
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults

    def spelled(names, values):
        return [(name.arg, value and ast.unparse(value)) for name, value in zip(names, values, strict=True)]

    return spelled(positional, defaults), spelled(arguments.kwonlyargs, arguments.kw_defaults)


def our_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return tuple(
        [
            (each.name, None if each.default is each.empty else repr(each.default))
            for each in parameters
            if each.kind in kinds
        ]
        for kinds in (
            {inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD},
            {inspect.Parameter.KEYWORD_ONLY},
        )
    )


def assert_takes_their_calls(ours, theirs):
    """Ours may have further parameters after theirs, if those have defaults."""
    (positional, keywords), (wanted, wanted_keywords) = our_parameters(ours), their_parameters(theirs)
    assert positional[: len(wanted)] == wanted
    others = dict(positional[len(wanted) :] + keywords)
    assert dict(wanted_keywords).items() <= others.items()
    assert all(default is not None for name, default in others.items() if name not in dict(wanted_keywords))
