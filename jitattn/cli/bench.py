import json
from pathlib import Path
from typing import Annotated

from typer import Option

from jitattn.cli import options
from jitattn.cli.options import Values
from jitattn.core.errors import InputError, JitAttnError


def bench(
    config: options.Config = None,
    prefill: Annotated[Values, Option(metavar="LIST", help="Batch x tokens. Default: 8x1024,1x8192.")] = None,
    decode: Annotated[Values, Option(metavar="LIST", help="Batch x keys. Default: 1x8192,16x4096,128x1024.")] = None,
    peers: Annotated[Values, Option(metavar="LIST", help="Such as sdpa,fa3. Default: all that are installed.")] = None,
    arch: Annotated[Values, Option(metavar="LIST", help="Fail unless this GPU is one of these targets.")] = None,
    dtype: options.Dtype = None,
    kv_dtype: options.KvDtype = None,
    page_size: options.PageSize = None,
    tp: options.Tp = None,
    jobs: options.Jobs = None,
    cpu: Annotated[bool, Option("--cpu", help="Time the torch backend on the CPU, at small sizes.")] = False,
    chart: Annotated[Path | None, Option(metavar="FILE", help="Also draw an .svg or a .png file.")] = None,
    as_json: options.Json = False,
) -> None:
    """Check and time a model's layers on this GPU, beside SDPA and each installed peer."""
    from jitattn.bench import chart as charts

    if not config:
        raise InputError("Give --config: a warm-up file, or a model's config.json, folder or hub name.")
    if chart:
        charts.check(chart)
    from jitattn.bench import command, reports

    chosen = options.overrides(arch, dtype, kv_dtype, page_size, tp)
    report = command.run(config, chosen, prefill, decode, peers or None, "cpu" if cpu else "cuda", jobs)
    print(json.dumps(report, indent=2) if as_json else reports.table(report), flush=True)
    if chart:
        charts.save(chart, reports.title(report), reports.chart_lines(report))
    if failed := reports.failures(report):
        raise JitAttnError(
            f"{options.counted(len(failed), 'case')} could not be timed, as the report says: {failed[0]}."
        )
