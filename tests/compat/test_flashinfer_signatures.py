import ast
import functools
import inspect

import pytest

from jitattn.compat import flashinfer
from tests.compat.upstream import assert_takes_their_calls, definition, our_parameters, source, their_parameters

FLASHINFER = f"flashinfer-python=={flashinfer.__version__}"

# Where the library defines what each of our modules has.
FILES = {
    "attention": "attention/_core.py",
    "cascade": "cascade.py",
    "decode": "decode.py",
    "mla": "mla/_batch_mla/_wrapper.py",
    "page": "page.py",
    "prefill": "prefill.py",
    "quantization": "quantization/packbits.py",
    "sparse": "sparse.py",
}
METHODS = ("__init__", "plan", "run", "begin_forward", "forward", "forward_return_lse", "reset_workspace_buffer")
NAMES = [
    (module, name)
    for module in FILES
    for name in flashinfer.__all__
    if hasattr(getattr(flashinfer, module), name)
    and name not in (*FILES, "single_prefill_with_kv_cache_return_lse")
    and (module in ("decode", "prefill") or "WithPagedKV" not in name)
]


@functools.cache
def tree(path):
    return source(FLASHINFER, f"flashinfer/{path}")


def test_every_name_is_checked_and_is_the_librarys():
    imports = (node for node in ast.walk(tree("__init__.py")) if isinstance(node, ast.ImportFrom))
    theirs = {each.asname or each.name for node in imports for each in node.names}
    ours = set(flashinfer.__all__) - set(FILES)
    assert ours <= theirs
    assert ours - {name for _, name in NAMES} == {"single_prefill_with_kv_cache_return_lse"}


@pytest.mark.parametrize(("module", "name"), NAMES)
def test_it_takes_the_librarys_calls(module, name):
    ours, theirs = getattr(flashinfer, name), definition(tree(FILES[module]), name)
    if not inspect.isclass(ours):
        assert_takes_their_calls(ours, theirs)
        return
    methods = {node.name: node for node in theirs.body if getattr(node, "name", None) in METHODS}
    assert "__init__" in methods
    for method, node in methods.items():
        if method == "plan" and node.args.vararg:  # it hands its arguments on, and only an overload names them
            node = next(each for each in theirs.body if getattr(each, "name", None) == "plan")
            if name == "BatchDecodeWithAttentionSinkWrapper":  # which has none, and hands them to its base
                assert ours.plan is flashinfer.BatchDecodeWithPagedKVCacheWrapper.plan
                continue
        if name == "BatchMLAPagedAttentionWrapper" and method != "__init__":
            wanted = [name for part in their_parameters(node) for name, _ in part]  # ours has defaults for all
            assert set(wanted) <= {name for part in our_parameters(getattr(ours, method)) for name, _ in part}
        else:
            assert_takes_their_calls(getattr(ours, method), node)
