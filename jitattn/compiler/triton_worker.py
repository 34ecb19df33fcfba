"""The child process of triton.py, run as a script: compiles FOLDER/kernel.py as FOLDER/recipe.json says."""

import ast
import importlib
import json
import re
import sys
import traceback
from pathlib import Path
from typing import Any

_SCALAR_TYPES = {"i32": "i32", "i64": "i64", "f32": "fp32"}


def _type_of(parameter: dict[str, Any]) -> str:
    return f"*{parameter['element']}" if parameter["kind"] == "pointer" else _SCALAR_TYPES[parameter["kind"]]


def main(folder: Path) -> None:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, compiler

    # Triton's key for its own cache, which is thrown away here, takes a second to hash its whole installation.
    compiler.get_cache_key = lambda *_, **__: ""

    recipe = json.loads((folder / "recipe.json").read_text())
    sys.path.insert(0, str(folder))
    function = getattr(importlib.import_module("kernel"), recipe["entry"])
    signature = {parameter["name"]: _type_of(parameter) for parameter in recipe["parameters"]}
    if list(signature) != function.arg_names:
        sys.exit(f"the recipe's parameters are {list(signature)}, but the kernel's are {function.arg_names}")
    promises = {
        (position,): [["tt.divisibility", 16]]
        for position, parameter in enumerate(recipe["parameters"])
        if parameter["multiple_of_16"]
    }
    options = {name: ast.literal_eval(value) for name, value in (flag.split("=") for flag in recipe["flags"])}
    kernel = triton.compile(
        ASTSource(function, signature, attrs=promises),
        target=GPUTarget("cuda", int(re.sub(r"\D", "", recipe["arch"])), 32),
        options={"num_warps": recipe["threads"] // 32, **options},
    )

    ptx, metadata = kernel.asm["ptx"], kernel.metadata
    facts = {
        "ptx": ptx,
        "version": triton.__version__,
        "cuda_major": int(re.findall(r"^\.version (\d+)", ptx, re.MULTILINE)[0]) + 4,  # PTX 8 is CUDA 12's
        "threads": 32 * metadata.num_warps,
        "shared_bytes": metadata.shared,
        "tensor_memory_columns": metadata.tmem_size or 0,
        "scratch_bytes": metadata.global_scratch_size + metadata.profile_scratch_size,
    }
    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    (folder / "output.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]))
    except Exception as error:
        traceback.print_exc()
        cause: BaseException = error
        while cause.__cause__:  # Triton wraps an error once for each function that it passes through
            cause = cause.__cause__
        sys.exit(str(cause) or repr(cause))  # the parent reports the last line
