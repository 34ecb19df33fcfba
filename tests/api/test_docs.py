import re
import sys
import types
from pathlib import Path

import pytest

import jitattn

PAGE = Path(__file__).parents[2] / "docs" / "api.md"


@pytest.mark.parametrize("name", ["api.md", "variants.md"])
@pytest.mark.parametrize("where", ["anywhere", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_examples_run(name, where, monkeypatch):
    """They take a GPU if there is one, so `pytest -m gpu` should pick them too."""
    examples = re.findall(r"```python\n(.*?)```", PAGE.with_name(name).read_text(), re.DOTALL)
    assert examples
    monkeypatch.setitem(sys.modules, "page", page := types.ModuleType("page"))  # where Dynamo looks up its globals
    exec(compile("\n".join(examples), name, "exec"), vars(page))


def test_the_page_names_every_attention_function():
    functions = [
        name
        for name in jitattn.__all__
        if getattr(jitattn, name).__module__.startswith(("jitattn.api", "jitattn.hooks"))
    ]
    assert [name for name in functions if f"`{name}" not in PAGE.read_text()] == []
