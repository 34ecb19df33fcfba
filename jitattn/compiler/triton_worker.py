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


def _ptxas_version(capability: int) -> str:
    """With the patch number, which changes binaries too."""
    from triton.backends.nvidia.compiler import get_ptxas_version

    try:
        return str(re.findall(r"V(\d+\.\d+\.\d+)", get_ptxas_version(capability))[0])
    except (RuntimeError, OSError) as error:
        variable = "TRITON_PTXAS_BLACKWELL_PATH" if capability >= 100 else "TRITON_PTXAS_PATH"
        sys.exit(f"{error}. Set {variable} to the path of a ptxas that runs.")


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
    capability, gpu_capability = recipe["capabilities"]
    ptxas = _ptxas_version(gpu_capability)
    kernel = triton.compile(
        ASTSource(function, signature, attrs=promises),
        target=GPUTarget("cuda", capability, 32),
        options={"num_warps": recipe["threads"] // 32, **options},
    )

    metadata = kernel.metadata
    facts = {
        "ptx": kernel.asm["ptx"],
        "compiler": f"triton {triton.__version__} ptxas {ptxas}",
        "cuda_major": int(ptxas.partition(".")[0]),
        "threads": 32 * metadata.num_warps,
        "shared_bytes": metadata.shared,
        "tensor_memory_columns": metadata.tmem_size or 0,
        "scratch_bytes": metadata.global_scratch_size + metadata.profile_scratch_size,
    }
    cubin = kernel.asm["cubin"]
    if capability != gpu_capability:
        cubin = compiler.make_backend(metadata.target).make_cubin(kernel.asm["ptx"], {}, metadata, gpu_capability)
    (folder / "kernel.cubin").write_bytes(cubin)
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
