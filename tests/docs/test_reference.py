"""The reference is complete, and what points into the manual finds its page. `mkdocs build --strict` checks anchors."""

import ast
import dataclasses
import inspect
import re
from pathlib import Path

import typer

import jitattn
from jitattn.aot import file_values
from jitattn.cli.app import app
from jitattn.core import options, settings
from jitattn.families import registry
from tests.docs.pages import PAGES
from tests.store.host import ROOT
from tools import manual


def unnamed(names, *pages):
    text = "".join(manual.on_page_markdown(PAGES[f"docs/{page}.md"]) for page in pages)
    return [name for name in names if not re.search(rf"`(jitattn\.)?{re.escape(name)}[`(]", text)]


def commands(group, prefix):
    for name, command in group.commands.items():
        yield from (
            commands(command, f"{prefix} {name}") if hasattr(command, "commands") else [(f"{prefix} {name}", command)]
        )


def test_commands():
    for name, command in commands(typer.main.get_command(app), "jitattn"):
        flags = [flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")]
        assert [word for word in (name, *flags) if word not in PAGES["docs/commands.md"]] == []


def test_settings_formats_and_backends():
    assert unnamed([f"JITATTN_{each.name.upper()}" for each in dataclasses.fields(settings.Settings)], "settings") == []
    assert unnamed(file_values.PARSERS, "formats") == []
    assert unnamed(registry.Backend, "backends") == unnamed(registry.Backend, "settings") == []


def test_a_guide_names_every_attention_function():
    modules = ("jitattn.api", "jitattn.hooks")
    names = [name for name in jitattn.__all__ if getattr(jitattn, name).__module__.startswith(modules)]
    assert unnamed(names, "api", "backends", "plan-run", "sparse", "variants") == []


def test_every_argument_is_explained():
    functions = (jitattn.flash_attn_func, jitattn.flash_attn_varlen_func, jitattn.flash_attn_with_kvcache)
    names = {name for function in functions for name in inspect.signature(function).parameters} | options.KEYWORDS
    assert unnamed(names - {"k_cache", "v_cache", "keywords"}, "options", "api") == []


def test_every_family_is_listed():
    assert (
        unnamed([each.name for backend in registry.Backend for each in registry.families_of(backend)], "families") == []
    )


def test_every_public_name_has_its_signature():
    others = ["register", "batch_prefill_with_kv_cache_plan", "BatchMLAPagedAttentionWrapper.run"]
    assert unnamed([*jitattn.__all__, *others], "python") == []
    blocks = re.findall(r"```python\n(.*?)\n```", "\n".join(manual.python()), re.S)
    shown = [ast.parse(f"def {block}: ...").body[0] for block in blocks]
    arguments = next(each.args for each in shown if each.name == "flash_attn_func")
    names = [each.arg for each in (*arguments.args, *arguments.kwonlyargs, arguments.kwarg)]
    assert names == list(inspect.signature(jitattn.flash_attn_func).parameters)


def test_links_and_mentions_lead_to_pages():
    targets = [
        (page, ROOT / Path(page).parent / target)
        for page, text in PAGES.items()
        for target in re.findall(r"\]\(([\w./-]+\.(?:md|svg))[#)]", text)
    ]
    for folder in ("jitattn", "templates", "tests", "tools"):
        for path in (ROOT / folder).rglob("*"):
            if path.suffix in (".py", ".cuh", ".cc", ".h", ".jinja", ".sh"):
                targets += [(str(path), ROOT / each) for each in re.findall(r"docs/[\w/-]+\.md", path.read_text())]
    assert [(origin, str(target)) for origin, target in targets if not target.exists()] == []
