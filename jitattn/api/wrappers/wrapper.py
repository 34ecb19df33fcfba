"""What the four wrappers share."""

import functools
from collections.abc import Callable, Collection
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from jitattn.api.wrappers import arguments, results
from jitattn.api.wrappers.arguments import LAYOUTS, Hooks, RunKeywords, Scoring, Sizes, one_of, with_hooks
from jitattn.api.wrappers.batches import Planner
from jitattn.api.wrappers.custom_masks import MaskSource
from jitattn.api.wrappers.graph_mode import Bounds, GraphBuffers, GraphMode
from jitattn.api.wrappers.lengths import Lengths
from jitattn.api.wrappers.plan import NO_DESCALES, NO_POSITIONS, Attention, Names, Positions
from jitattn.api.wrappers.results import Scales
from jitattn.core.log import warn_once
from jitattn.core.scalars import limit, real


class Wrapper:
    _names = Names()

    def __init__(
        self,
        workspace: Tensor,
        kv_layout: str,
        buffers: GraphBuffers | None,
        batch_invariant: bool = False,
        most_rows: int | None = None,
    ) -> None:
        if not isinstance(workspace, Tensor):
            raise TypeError(
                f"float_workspace_buffer has type {type(workspace).__name__}, but must be a tensor on the device to "
                "run on. An empty one will do."
            )
        self.device = workspace.device
        self._heads_first = one_of("kv_layout", kv_layout, LAYOUTS) == "HND"
        self._planner = Planner(self.device, buffers and GraphMode(buffers, self.device, most_rows))
        self._memory, self._on_gpu = self._planner.memory, self.device.type == "cuda"
        self._batch_invariant = batch_invariant
        self._attention: Attention | None = None
        self._planned: Attention | None = None  # as `plan` left it, before any `forward`
        self._captured: dict[Attention, tuple[object, ...]] = {}  # with their settings. Graphs point to their tensors.

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return self._memory.fixed

    def _plan(
        self,
        sizes: Sizes,
        scoring: Scoring,
        hooks: Hooks,
        splits_keys: bool,
        lengths: Lengths,
        pages: tuple[str, object] | None,
        mask: MaskSource | None,
        bounds: Bounds,
    ) -> None:
        scoring = with_hooks(scoring, hooks)
        if self._batch_invariant or not splits_keys:
            scoring = scoring._replace(splits_keys=False)
        batch = self._planner.plan(lengths, pages, mask, bounds)
        self._attention = self._planned = Attention(sizes, batch, scoring, self._memory, self._names, NO_POSITIONS)
        if self._captured and self._memory.fixed:
            _warn_of_changes(_settings(self._planned), self._captured.values())

    def _in_force(self) -> Attention:
        if self._attention is None:
            raise RuntimeError(f"{type(self).__name__} has no plan to run. Call plan first.")
        return self._attention

    def _for_one_run(self, window_left: int | None, keywords: RunKeywords) -> Attention:
        attention = self._in_force()
        positions = Positions(
            q_rope_offset=keywords.pop("q_rope_offset", None), k_rope_offset=keywords.pop("k_rope_offset", None)
        )
        scoring = with_hooks(attention.scoring, cast(Hooks, keywords))
        if window_left is not None and (left := limit("window_left", window_left)) != scoring.window_left:
            scoring = scoring._replace(window_left=left)
        if scoring is attention.scoring and positions.q_rope_offset is positions.k_rope_offset is None:
            return attention
        return attention.with_scoring(scoring, positions)

    def _attend(
        self,
        attention: Attention,
        q: Tensor | None,
        k: Tensor | None,
        v: Tensor,
        qv: Tensor | None,
        sinks: Tensor | None,
        scales: Scales,
        out: Tensor | None,
        lse: Tensor | None,
        return_lse: bool,
        lse_base: str,
        lse_layout: str,
    ) -> Any:
        if scales[0] is scales[1] is scales[2] is None:
            scale, descales, factor = attention.scale, NO_DESCALES, 1.0
        else:
            scale, descales, factor = results.scales_of(attention, scales)
        queries = q if qv is None else qv
        self._note_run(attention, q, k, v, qv)
        wants_lse = bool(return_lse) or lse is not None
        if wants_lse:
            results.check_lse(lse, lse_base, lse_layout, queries)
        sizes, narrows = attention.sizes, attention.narrows
        if narrows and out is not None and isinstance(queries, Tensor):
            results.check_result("out", out, (*queries.shape[:-1], sizes.head_dim_v), torch.float16, self.device)
        result, natural = attention.run(q, k, v, qv, None if narrows else out, sinks, scale, descales, wants_lse)
        if narrows:
            result = result.half() if out is None else out.copy_(result)
        if factor != 1:
            # A backward pass needs the kernel's own result as it was.
            result = result * factor if result.requires_grad and out is None else result.mul_(factor)
        if natural is not None:
            lse = results.converted_lse(natural, lse, lse_base, lse_layout)
        return (result, lse) if return_lse else result

    def _note_run(self, attention: Attention, q: Any, k: Any, v: Tensor, qv: Any) -> None:
        if self._on_gpu and not is_compiling():
            if torch.cuda.is_current_stream_capturing():
                self._note_capture(attention, q, k, v, qv)
            elif self._memory.unused:
                self._memory.note_first_run()

    def _note_capture(self, attention: Attention, q: Any, k: Any, v: Tensor, qv: Any) -> None:
        if graph_mode := self._planner.graph_mode:
            attention.check(q, k, v, qv)
            graph_mode.note_capture(q if qv is None else qv, None if attention.sizes.page_size else v)
        assert self._planned is not None
        self._captured[self._planned] = _settings(self._planned)


def returning_lse(method: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(method)(lambda *args, **kwargs: method(*args, **kwargs, return_lse=True))


class Inert:
    """Methods with which callers look after FlashInfer's workspaces and modules."""

    def reset_workspace_buffer(self, float_workspace_buffer: Tensor, int_workspace_buffer: Tensor) -> None:
        """Does nothing, as no workspace is used."""

    def end_forward(self) -> None:
        """Does nothing, as in the releases of FlashInfer that have it."""

    def prewarm_paged_kv_stride_variant(self, variant: str = "independent") -> None:
        """Does nothing, as every kernel takes K and V with strides of their own."""


class KVWrapper(Wrapper, Inert):
    """The methods that all of FlashInfer's wrappers have but MLA's."""

    run: Callable[..., Any]

    def run_return_lse(self, *args: Any, **kwargs: Any) -> Any:
        kwargs.setdefault("return_lse", True)
        return self.run(*args, **kwargs)

    def workspace_size(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        """The bytes of float and of int workspace that a plan needs: none, as each run allocates its own scratch."""
        return 0, 0

    def _rescore(self, **settings: Any) -> None:
        """For `forward`, whose arguments replace the plan's until the next plan."""
        attention, given = self._in_force(), arguments.scoring_of(**settings)
        kept = {name: getattr(attention.scoring, name) for name in Scoring._field_defaults}
        if (scoring := given._replace(**kept)) != attention.scoring:
            self._attention = attention.with_scoring(scoring, NO_POSITIONS)

    def _rescale(self, sm_scale: float | None) -> None:
        """For runs that bring their own scale. None is the plan's."""
        attention = self._in_force()
        assert self._planned is not None
        wanted = self._planned.scoring.sm_scale if sm_scale is None else real("sm_scale", sm_scale)
        if wanted != attention.scoring.sm_scale:
            self._attention = attention.with_scoring(attention.scoring._replace(sm_scale=wanted), NO_POSITIONS)


_SETTINGS = (*Sizes._fields, *Scoring._fields, "custom_mask")


def _settings(attention: Attention) -> tuple[object, ...]:
    """What a graph keeps as it was captured."""
    *scalars, score_mod, mask_mod, block_mask, softmax = attention.scoring
    hooks = score_mod and _as_captured(score_mod, ()), mask_mod and _as_captured(None, (mask_mod,)), block_mask
    return *attention.sizes, *scalars, *hooks, softmax, attention.batch.mask is None


def _as_captured(score_mod: Callable[..., Any] | None, mask_mods: tuple[Callable[..., Any], ...]) -> object:
    """A fresh closure over the same numbers and tensors is no change, and neither is a write to those tensors."""
    from jitattn.hooks.trace.tracer import bind

    bound = bind(score_mod, mask_mods)
    return bound.hooks, bound.numbers, [(each.data_ptr(), each.shape, each.stride()) for each in bound.tensors]


def _warn_of_changes(planned: tuple[object, ...], captured: Collection[tuple[object, ...]]) -> None:
    if planned not in captured:
        *_, latest = captured
        changed = ", ".join(name for name, new, old in zip(_SETTINGS, planned, latest, strict=True) if new != old)
        warn_once(
            f"plan changed {changed} after a CUDA graph captured a run. A replay follows only the lengths, the pages "
            "and the bits of a mask, so capture again, or use a wrapper for each setting."
        )
