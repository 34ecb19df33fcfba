"""Options and wording that several commands share."""

from pathlib import Path
from typing import Annotated, TypeAlias

from typer import Option

Values: TypeAlias = list[str] | None

Config = Annotated[
    Values,
    Option(metavar="X", help="A warm-up file, or a model's or pipeline's config, folder or hub name. Repeatable."),
]
Lockfile = Annotated[Path | None, Option(metavar="FILE", help="Exactly the kernels that this lockfile pins.")]
Arch = Annotated[Values, Option(metavar="LIST", help="Targets, such as sm_90a,sm_80. Default: the GPUs present.")]
Dtype = Annotated[Values, Option(metavar="LIST", help="Of the queries. Default: the config's.")]
KvDtype = Annotated[
    Values, Option(metavar="LIST", help="Of the KV cache: auto (as the queries) or fp8. Default: the config's.")
]
PageSize = Annotated[Values, Option(metavar="LIST", help="Default: 1,16. With 0, only unpaged keys.")]
Tp = Annotated[Values, Option(metavar="LIST", help="Tensor-parallel sizes. Default: 1.")]
Server = Annotated[str | None, Option(metavar="NAME", help="vllm or sglang: build what its plugin loads.")]
Train = Annotated[bool, Option("--train", help="Also the kernels of the backward pass.")]
Jobs = Annotated[int | None, Option(min=1, metavar="N", help="Compiles at once. Default: what CPUs and memory allow.")]
AllowPartial = Annotated[bool, Option("--allow-partial", help="Only warn of layers that have no kernel.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def overrides(
    arch: Values,
    dtype: Values,
    kv_dtype: Values,
    page_size: Values,
    tp: Values,
    server: str | None = None,
    train: bool = False,
) -> dict[str, object]:
    given = {"arch": arch, "dtype": dtype, "kv_dtype": kv_dtype, "page_size": page_size, "tp": tp}
    chosen: dict[str, object] = {name: values or None for name, values in given.items()}
    return chosen | {"train": train or None} | ({} if server is None else {"server": server})


def counted(count: int, noun: str = "kernel") -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def size(count: int) -> str:
    if count >= 10**9:
        return f"{count / 1e9:.1f} GB"
    return f"{count / 1e6:.1f} MB" if count >= 10**6 else f"{count / 1e3:.0f} KB"
