import re
from pathlib import Path

import jitattn

PAGE = Path(__file__).parents[2] / "docs" / "api.md"


def test_the_examples_run():
    examples = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert examples
    exec(compile("\n".join(examples), PAGE.name, "exec"), {"__name__": "examples"})


def test_the_page_names_every_attention_function():
    functions = [name for home, names in jitattn._HOMES.items() if home.startswith("api.") for name in names]
    assert [name for name in functions if f"`{name}" not in PAGE.read_text()] == []
