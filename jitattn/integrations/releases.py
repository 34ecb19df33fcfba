"""The servers' releases that the plugins support."""

from importlib.metadata import version

from jitattn.core.errors import JitAttnError

# The backends build on classes that the servers change between releases, and a change can cost a mask in silence.
RELEASES = {"vllm": ("0.35", "0.36"), "sglang": ("0.5", "1.0")}


def supported(server: str) -> str:
    return f"{server} {' and '.join(f'{release}.x' for release in RELEASES[server])}"


def check_release(server: str) -> None:
    if ".".join((installed := version(server)).split(".")[:2]) not in RELEASES[server]:
        raise JitAttnError(
            f"jitattn's backend supports {supported(server)}, but {installed} is installed. "
            "Install such a release, or choose another attention backend."
        )
