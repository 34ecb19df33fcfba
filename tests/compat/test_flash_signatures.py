import ast
import importlib

import pytest

from tests.compat.upstream import assert_takes_their_calls, definition, source

FLASH_ATTN, FLASH_MLA = "flash-attn==2.8.3", "sgl-flash-mla==1.0.0"
NEWER_FLASH_ATTN_3 = "fa3-fwd==0.0.3"  # a build of the interface from after `return_attn_probs` came


def functions_of(tree, prefixes):
    return [node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name.startswith(prefixes)]


@pytest.mark.parametrize(
    ("module", "requirement", "path", "prefixes", "count"),
    [
        ("flash_attn", FLASH_ATTN, "flash_attn/flash_attn_interface.py", "flash_attn_", 7),
        ("flash_attn.bert_padding", FLASH_ATTN, "flash_attn/bert_padding.py", "pad_input", 1),
        ("flash_attn_interface", FLASH_ATTN, "hopper/flash_attn_interface.py", ("flash_attn_", "get_"), 6),
        ("flash_attn_interface", NEWER_FLASH_ATTN_3, "fa3_fwd_interface.py", ("flash_attn_", "get_"), 6),
        ("flash_mla", FLASH_MLA, "flash_mla/flash_mla_interface.py", ("flash_mla_with", "get_mla_metadata"), 2),
    ],
)
def test_every_function_takes_the_librarys_calls(module, requirement, path, prefixes, count):
    ours, theirs = (
        importlib.import_module(f"jitattn.compat.{module}"),
        functions_of(source(requirement, path), prefixes),
    )
    assert len(theirs) == count
    for function in theirs:
        assert_takes_their_calls(getattr(ours, function.name), function)


@pytest.mark.parametrize(("module", "name"), [("bert_padding", "unpad_input"), ("layers.rotary", "apply_rotary_emb")])
def test_so_do_the_helpers(module, name):
    tree = source(FLASH_ATTN, f"flash_attn/{module.replace('.', '/')}.py")
    ours = importlib.import_module(f"jitattn.compat.flash_attn.{module}")
    assert_takes_their_calls(getattr(ours, name), definition(tree, name))


def test_another_order_is_noticed():
    from jitattn import flash_attn_func

    with pytest.raises(AssertionError):
        theirs = definition(source(FLASH_ATTN, "flash_attn/flash_attn_interface.py"), "flash_attn_func")
        assert_takes_their_calls(flash_attn_func, theirs)
