import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[3] / "docs" / "plan-run.md"


@pytest.mark.parametrize("where", ["anywhere", pytest.param("with its graph", marks=pytest.mark.gpu)])
def test_the_examples_run(where):
    examples = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert examples
    exec(compile("\n".join(examples), PAGE.name, "exec"), {"__name__": "examples"})
