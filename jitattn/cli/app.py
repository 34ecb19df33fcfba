"""The tree of commands."""

from collections.abc import Callable
from typing import Annotated

import typer

from jitattn import __version__
from jitattn.cli import bench, bundle, cache, doctor, hub, lock, show, warmup


def _group(summary: str, **commands: Callable[..., None]) -> typer.Typer:
    group = typer.Typer(
        help=summary,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # importing rich would take longer than the rest of --help
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name, command in commands.items():
        group.command(name)(command)
    return group


app = _group(
    "Build, pin, publish, inspect and time attention kernels.",
    warmup=warmup.warmup,
    lock=lock.lock,
    show=show.show,
    doctor=doctor.doctor,
    bench=bench.bench,
)
app.add_typer(
    _group("Carry kernels in one file.", create=bundle.create, install=bundle.install, verify=bundle.verify),
    name="bundle",
)
app.add_typer(_group("Publish kernels on the Hugging Face Hub.", push=hub.push), name="hub")
app.add_typer(
    _group(
        "Look after the cache.",
        dir=cache.directory,
        list=cache.listing,
        verify=cache.verify,
        prune=cache.prune,
        clear=cache.clear,
    ),
    name="cache",
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print("jitattn", __version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass
