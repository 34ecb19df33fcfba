"""The names under which kernels take the strides of their tensors."""


def stride_names(*tensors: str, rows: str = "row") -> dict[str, tuple[str, ...]]:
    return {name: tuple(f"{name}_{axis}_stride" for axis in ("batch", rows, "head")) for name in tensors}
