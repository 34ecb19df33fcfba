"""A plan in force: it checks each run against what was planned, and makes it a call like any other."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from jitattn import settings
from jitattn.api.call import PLANNED, Extension, Options, Tensors
from jitattn.api.describe import describe
from jitattn.api.dispatch import dispatch, explaining, key_of, remember
from jitattn.api.operators import trace
from jitattn.api.options import checked
from jitattn.api.planned import alibi
from jitattn.api.planned.arguments import DTYPES, FP8, Scoring, Sizes
from jitattn.api.planned.batches import Batch
from jitattn.api.planned.memory import Memory
from jitattn.api.plans import Plan, make_plan
from jitattn.problem import Extras
from jitattn.runtime.launcher import eager_signature, signature

Descales: TypeAlias = tuple[Tensor | None, Tensor | None, Tensor | None]

NO_DESCALES: Descales = (None, None, None)
_NO_EXTRAS = Extras()


class Positions(NamedTuple):
    """What a single run may say about the encoding of positions."""

    q_rope_offset: Tensor | None = None
    k_rope_offset: Tensor | None = None
    alibi_slopes: Tensor | None = None


class Names(NamedTuple):
    """What the caller knows the tensors as."""

    q: str = "q"
    k: str = "k"
    v: str = "v"
    qv: str = ""  # only MLA has one


_NO_OTHERS = (None,) * (len(Tensors._fields) - Tensors._fields.index("q_descale"))
_NONE_AFTER_SINKS = (None,) * (len(Tensors._fields) - Tensors._fields.index("sinks") - 1)

_known_runs: dict[int | None, Plan] = {}
settings.on_change(_known_runs.clear)


@functools.lru_cache(maxsize=256)
def _number_of(sizes: Sizes, scalars: tuple[Any, ...], is_latent: bool) -> int:
    return signature(*sizes[:5], *map(DTYPES.index, sizes[5:]), *scalars, is_latent)


class Attention:
    """Takes k and v as ([pages,] tokens, kv_heads, dim), and gives the kernels' own results."""

    def __init__(
        self, sizes: Sizes, batch: Batch, scoring: Scoring, memory: Memory, names: Names, positions: Positions
    ) -> None:
        self.sizes, self.batch, self.scoring, self.memory, self.names = sizes, batch, scoring, memory, names
        self.positions = positions
        self.scale = sizes.head_dim**-0.5 if scoring.sm_scale is None else scoring.sm_scale
        self._indexes: tuple[Tensor | None, ...] = (  # the fields of `Tensors` from cu_seqlens_q to cache_leftpad
            (batch.qo_indptr, None, None, batch.keys, batch.pages, batch.kv_starts, None)
            if sizes.page_size
            else (batch.qo_indptr, batch.kv_indptr, None, batch.keys, None, None, None)
        )
        self._causal = scoring.causal and batch.mask is None
        self._extension = self._extension_with(scoring.score_mod)

        # All that the checks and the kernels' plan depend on, beside a run's own arguments.
        self._number = None
        if self._extension is None and scoring.pos_encoding_mode == "NONE" and not is_compiling():
            scalars = self._causal, scoring.window_left, scoring.logits_soft_cap, scoring.splits_keys
            self._number = signature(
                *self._indexes,
                _number_of(sizes, scalars, bool(names.qv)),
                batch.rows,
                batch.most_rows,
                batch.most_queries,
                batch.most_keys,
                0 if sizes.page_size else batch.kv_end,
            )
        self.narrows = sizes.q_dtype is FP8 and sizes.out_dtype is torch.float16  # kernels give bfloat16 for fp8
        self._others = self._indexes + _NO_OTHERS

    def _options(self, scale: float, wants_lse: bool) -> Options:
        return Options(
            PLANNED,
            scale,
            self._causal,
            self.scoring.window_left,
            softcap=self.scoring.logits_soft_cap,
            num_splits=int(not self.scoring.splits_keys),
            wants_lse=wants_lse,
            only_qv=not self.sizes.head_dim,
            max_seqlen_q=self.batch.most_queries,
            max_seqlen_k=self.batch.most_keys,
        )

    def with_scoring(self, scoring: Scoring, positions: Positions) -> "Attention":
        return Attention(self.sizes, self.batch, scoring, self.memory, self.names, positions)

    def run_plainly(
        self, q: Tensor | None, k: Tensor | None, v: Tensor, qv: Tensor | None, out: Tensor | None
    ) -> Tensor | None:
        """The run of nearly every layer, with the least work on the host. Gives None for one that needs more."""
        if is_compiling() or self._number is None or self.narrows or self.memory.unused or explaining.get():
            return None
        try:
            if is_grad_enabled() and (
                v.requires_grad
                or (q is not None and q.requires_grad)
                or (k is not None and k.requires_grad)
                or (qv is not None and qv.requires_grad)
                or (out is not None and out.requires_grad)
            ):
                return None
            key = eager_signature(v, q, k, qv, out, self._number, self.scale)
        except (AttributeError, TypeError, RuntimeError):  # an argument of an unusual type is left to the checks
            return None
        if key is None:  # a capture, which the wrapper must note
            return None
        tensors = (q, k, v, out, None, qv) + self._others  # noqa: RUF005 (unpacking takes three times as long)
        plan = _known_runs.get(key) or self._new_plan(key, tensors, self.scale, False, False)
        return plan(tensors, _NO_EXTRAS)[0]

    def run(
        self,
        q: Tensor | None,
        k: Tensor | None,
        v: Tensor,
        qv: Tensor | None,
        out: Tensor | None,
        sinks: Tensor | None,
        scale: float,
        descales: Descales,
        wants_lse: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """A repeated run is found under a key of its own, shorter than a call's, which vouches for `check` too."""
        tensors = (q, k, v, out, None, qv, *self._indexes, *descales, sinks, *_NONE_AFTER_SINKS)
        if self._number is None or is_compiling() or explaining.get():
            return self._dispatch(Tensors._make(tensors), scale, wants_lse)
        key, gradients = key_of((q, k, v, qv, out, sinks, *descales), (self._number, scale, wants_lse))
        plan = _known_runs.get(key) or self._new_plan(key, tensors, scale, wants_lse, gradients)
        return plan(tensors, _NO_EXTRAS)

    def _new_plan(
        self, key: int | None, tensors: tuple[Any, ...], scale: float, wants_lse: bool, gradients: bool
    ) -> Plan:
        given = Tensors._make(tensors)
        self.check(given.q, given.k, given.v, given.qv)
        options = checked(self._options(scale, wants_lse))
        plan = make_plan(describe(given, options, gradients), options, given.v.device)
        remember(_known_runs, key, plan)
        return plan

    def _dispatch(self, tensors: Tensors, scale: float, wants_lse: bool) -> tuple[Tensor, Tensor | None]:
        self.check(tensors.q, tensors.k, tensors.v, tensors.qv)
        scoring, batch, extension = self.scoring, self.batch, self._extension
        if scoring.pos_encoding_mode == "ALIBI":
            if (slopes := self.positions.alibi_slopes) is None:
                slopes = self.memory.constant(("slopes", self.sizes.heads), self._standard_slopes)
            sees_no_later_key = self._causal or batch.most_queries <= 1
            if sees_no_later_key and tensors.sinks is None and scoring.score_mod is None and scoring.softmax is True:
                tensors = tensors._replace(alibi_slopes=slopes)
            else:
                extension = self._extension_with(alibi.signed_bias(slopes, batch.shifts, scoring.score_mod))
        out, lse = (trace if is_compiling() else dispatch)(tensors, self._options(scale, wants_lse), extension)
        if tensors.alibi_slopes is not None and lse is not None:
            alibi.correct_lse(lse, tensors.alibi_slopes, batch.shifts, batch.qo_indptr)
        return out, lse

    def _standard_slopes(self) -> Tensor:
        return alibi.standard_slopes(self.sizes.heads, self.memory.device)

    def _extension_with(self, score_mod: Callable[..., Any] | None) -> Extension | None:
        scoring, mask, (q_positions, k_positions, _) = self.scoring, self.batch.mask, self.positions
        rope = None
        if scoring.pos_encoding_mode == "ROPE_LLAMA":
            rope = scoring.rope_theta, scoring.rope_scale
        elif q_positions is not None or k_positions is not None:
            raise ValueError(
                f"{'k' if q_positions is None else 'q'}_rope_offset is given, but pos_encoding_mode is "
                f"{scoring.pos_encoding_mode!r}, so nothing is rotated. Plan with 'ROPE_LLAMA'."
            )
        mask_mods, starts = ((), None) if mask is None else ((mask.visible,), mask.starts)
        if scoring.mask_mod is not None:
            mask_mods, starts = (scoring.mask_mod, *mask_mods), None  # type: ignore[assignment]
        if score_mod is None and not mask_mods and scoring.softmax is True and scoring.block_mask is None and not rope:
            return None
        return Extension(
            score_mod, mask_mods, scoring.softmax, scoring.block_mask, starts, rope, q_positions, k_positions
        )

    def check(self, q: object, k: object, v: object, qv: object) -> None:
        (heads, kv_heads, head_dim, head_dim_v, page_size, q_dtype, kv_dtype, _), names = self.sizes, self.names
        rows, device = range(self.batch.rows, self.batch.most_rows + 1), self.memory.device
        slots = (_ANY, page_size) if page_size else (range(self.batch.kv_end, _ANY.stop),)
        if head_dim:
            _check(names.q, q, (rows, heads, head_dim), device, q_dtype, "q_data_type")
            _check(names.k, k, (*slots, kv_heads, head_dim), device, kv_dtype, "kv_data_type")
        if names.qv:
            _check(names.qv, qv, (rows, heads, head_dim_v), device, q_dtype, "q_data_type")
        _check(names.v, v, (*slots, kv_heads, head_dim_v), device, kv_dtype, "kv_data_type")


_ANY = range(2**62)


def _check(
    name: str, tensor: object, wanted: tuple[int | range, ...], device: torch.device, dtype: torch.dtype, argument: str
) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} has type {type(tensor).__name__}, but must be a torch.Tensor.")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the workspace, and so the plan, is on {device}.")
    (first, *rest), shape = wanted, tuple(tensor.shape)
    assert isinstance(first, range)
    if list(shape[1:]) != rest or not first.start <= shape[0] < first.stop:
        axes = "(pages, page_size, heads, dim)" if len(wanted) == 4 else "(tokens, heads, dim)"
        raise ValueError(
            f"{name} has shape {shape} when read as {axes}, but the plan is for ({_spelled(first)}, "
            f"{', '.join(map(str, rest))}). Check the layout, or plan again."
        )
    if tensor.dtype != dtype:
        raise TypeError(f"{name} has dtype {tensor.dtype}, but the plan is for {dtype}. Pass {argument} to plan.")


def _spelled(sizes: range) -> str:
    if sizes.stop == _ANY.stop:
        return f"{sizes.start} or more" if sizes.start else "any"
    return f"{sizes.start}" if len(sizes) == 1 else f"{sizes.start} to {sizes[-1]}"
