"""The binding's plans. A caller holds only a few ints for each, and its workspaces may have no room at all."""

import itertools
import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch

from jitattn.api.wrappers.arguments import Sizes
from jitattn.api.wrappers.batches import Batch, Planner
from jitattn.api.wrappers.custom_masks import packed_sizes
from jitattn.api.wrappers.graph_mode import Bounds, GraphBuffers, GraphMode
from jitattn.api.wrappers.lengths import Lengths

# Of int workspaces whose latest plans are kept. Those that a graph may point to are kept besides.
_MOST_WORKSPACES = 4096


@dataclass(slots=True)
class Record:
    planner: Planner
    batch: Batch
    sizes: Sizes  # each run brings its own dtypes
    lengths: Lengths

    @property
    def mask_bytes(self) -> int:
        return int(packed_sizes(self.lengths).sum())


_lock = threading.Lock()
_numbers = itertools.count(1)
_records: dict[int, Record] = {}
_latest: dict[Hashable, int] = {}  # of each int workspace, from the one that has gone unplanned longest
_for_graphs: dict[Hashable, int] = {}
_captured: dict[int, Record] = {}


def plan(
    device: torch.device,
    workspace: int,
    sizes: Sizes,
    lengths: Lengths,
    graph_rows: int | None,
) -> tuple[int, ...]:
    """Returns the `plan_info`. A plan replaces the earlier one with the int workspace at the same address."""
    with _lock:
        if graph_rows is not None:
            shape = (device, workspace, sizes, lengths.size, graph_rows)
            if number := _for_graphs.get(shape):
                return _recorded(number, _records[number].planner, sizes, lengths)
            planner = Planner(device, GraphMode(GraphBuffers(), device, graph_rows))
            plan_info = _recorded(next(_numbers), planner, sizes, lengths)
            _for_graphs[shape] = plan_info[0]
            return plan_info

        plan_info = _recorded(next(_numbers), Planner(device, None), sizes, lengths)
        place = (device, workspace) if workspace else plan_info  # an empty workspace may have no address
        _records.pop(_latest.pop(place, 0), None)
        _latest[place] = plan_info[0]
        if len(_latest) > _MOST_WORKSPACES:
            del _records[_latest.pop(next(iter(_latest)))]
        return plan_info


def _recorded(number: int, planner: Planner, sizes: Sizes, lengths: Lengths) -> tuple[int]:
    _records[number] = Record(planner, planner.plan(lengths, None, None, Bounds()), sizes, lengths)
    return (number,)


def find(plan_info: object) -> Record:
    number = plan_info[0] if isinstance(plan_info, Sequence) and len(plan_info) == 1 else None
    if not isinstance(number, int) or (record := _records.get(number)) is None:
        raise ValueError(
            "plan_info is not that of the latest plan with its int_workspace_buffer. Call plan first, and give each "
            "plan that stays in use an int workspace of its own."
        )
    return record


def keep(record: Record) -> None:
    """For ever, as a graph has captured a run of it."""
    _captured[id(record.planner)] = record
