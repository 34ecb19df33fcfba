"""A bar chart of each peer's time over jitattn's."""

import io
import re
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TypeAlias

from jitattn.core.errors import InputError, JitAttnError
from jitattn.store import files

# A line's label, and each peer's time over jitattn's. A heading has None.
Line: TypeAlias = tuple[str, Mapping[str, float] | None]

# They leave out the date, so that the same figures give the same file.
_METADATA: dict[str, dict[str, str | None]] = {".svg": {"Date": None, "Creator": None}, ".png": {"Software": "jitattn"}}
_OURS = re.compile(rb"\x89PNG.*?tEXtSoftware\0jitattn|<\?xml.*?time over jitattn", re.DOTALL)
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#999999", "#f0e442")  # Okabe-Ito
_TICKS = (0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 3, 4, 8, 16, 32, 64)


def _is_chart(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_OURS.match(file.read(2**22)))


def check(path: Path) -> None:
    """Before any timing, so that a slip costs no run."""
    if path.suffix.lower() not in _METADATA:
        raise InputError(f"The chart is {path}, but must be an .svg or a .png file.")
    files.check_output(path, "chart of jitattn's", _is_chart)
    if not find_spec("matplotlib"):
        raise JitAttnError("A chart needs matplotlib. Run `pip install matplotlib`.")


def save(path: Path, title: str, lines: Sequence[Line]) -> None:
    """Bars start at 1 on a logarithmic axis, so that twice as fast and twice as slow are equally long."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    peers = dict.fromkeys(peer for _, ratios in lines for peer in ratios or ())
    colours = dict(zip(peers, _COLOURS, strict=False))
    every = [1, *(ratio for _, ratios in lines for ratio in (ratios or {}).values())]
    steps = [max(1, len(ratios or ())) + 0.4 for _, ratios in lines]
    figure = Figure(figsize=(8.5, 1.4 + 0.17 * sum(steps)), layout="constrained")
    axes, top = figure.subplots(), 0.0
    for (label, ratios), step in zip(lines, steps, strict=True):
        place = {"y": top + step / 2, "va": "center", "transform": axes.get_yaxis_transform(), "size": 9}
        if ratios is None:
            axes.text(0.01, s=label, weight="bold", backgroundcolor="white", in_layout=False, **place)  # type: ignore[arg-type]
        else:
            axes.text(-0.01, s=label if ratios else f"{label}, no peer", ha="right", **place)  # type: ignore[arg-type]
        for position, (peer, ratio) in enumerate((ratios or {}).items()):
            bar = axes.barh(top + 0.7 + position, ratio - 1, height=0.9, left=1, color=colours[peer])
            axes.bar_label(bar, [f"{ratio:.2f}"], padding=3, size=8)
        top += step

    lowest, highest = min(every), max(*every, 1.25)
    margin = (highest / lowest) ** 0.09
    axes.set_xscale("log")
    axes.set_xticks(_TICKS, [f"{tick:g}" for tick in _TICKS])
    axes.minorticks_off()
    axes.set(xlim=(lowest / margin, highest * margin), ylim=(top, 0), yticks=[], axisbelow=True)
    axes.set_xlabel("The peer's time over jitattn's: above 1, jitattn is faster")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.grid(axis="x", color="#e5e5e5")
    axes.spines[["top", "left", "right"]].set_visible(False)
    figure.suptitle(title, size=11)
    handles = [Patch(color=colour, label=peer) for peer, colour in colours.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False, fontsize=9)

    suffix, image = path.suffix.lower(), io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jitattn"}):
        figure.savefig(image, format=suffix[1:], dpi=130, metadata=_METADATA[suffix])
    files.save(path, image.getvalue())
