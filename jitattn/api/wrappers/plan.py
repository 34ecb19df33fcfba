"""A plan in force: it checks each run against what was planned, and makes it a call like any other."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_compiling

from jitattn.api.wrappers import alibi, head_scales
from jitattn.api.wrappers.arguments import DTYPES, FP8, Scoring, Sizes
from jitattn.api.wrappers.batches import Batch
from jitattn.api.wrappers.memory import Memory
from jitattn.core.problem import Call
from jitattn.dispatch.bound_hooks import GivenHooks
from jitattn.dispatch.lookup import dispatch, explaining, key_of, prepare_under, recall
from jitattn.dispatch.operators import trace
from jitattn.dispatch.prepared import PreparedCall
from jitattn.dispatch.spellings import PLANNED
from jitattn.runtime.launcher import ODD_TYPE, eager_signature, signature

Descales: TypeAlias = tuple[Tensor | None, Tensor | None, Tensor | None]

NO_DESCALES: Descales = (None, None, None)


class Positions(NamedTuple):
    """What a single run may say about the encoding of positions."""

    q_rope_offset: Tensor | None = None
    k_rope_offset: Tensor | None = None
    alibi_slopes: Tensor | None = None


NO_POSITIONS = Positions()


class Names(NamedTuple):
    """What the caller knows the tensors as."""

    q: str = "q"
    k: str = "k"
    v: str = "v"
    qv: str = ""  # only MLA has one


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
        self._indexes: Call = {"cu_seqlens_q": batch.qo_indptr, "seqused_k": batch.keys}
        if sizes.page_size:
            self._indexes.update(page_table=batch.pages, cache_batch_idx=batch.kv_starts)
        else:
            self._indexes["cu_seqlens_k"] = batch.kv_indptr
        self._causal = scoring.causal and batch.mask is None
        self._extension = self._extension_with(scoring.score_mod)

        # All that the checks and the prepared call depend on, beside a run's own arguments.
        self._number = None
        if not self._extension and scoring.pos_encoding_mode == "NONE" and not is_compiling():
            scalars = self._causal, scoring.window_left, scoring.logits_soft_cap, scoring.splits_keys
            self._number = signature(
                *self._indexes.values(),
                _number_of(sizes, scalars, bool(names.qv)),
                batch.rows,
                batch.most_rows,
                batch.most_queries,
                batch.most_keys,
                0 if sizes.page_size else batch.kv_end,
            )
        self.narrows = sizes.q_dtype is FP8 and sizes.out_dtype is torch.float16  # kernels give bfloat16 for fp8

    def _options(self, scale: float, wants_lse: bool) -> Call:
        return {
            "entry": PLANNED,
            "softmax_scale": scale,
            "causal": self._causal,
            "window_left": self.scoring.window_left,
            "softcap": self.scoring.logits_soft_cap,
            "num_splits": int(not self.scoring.splits_keys),
            "return_softmax_lse": wants_lse,
            "only_qv": not self.sizes.head_dim,
            "max_seqlen_q": self.batch.most_queries,
            "max_seqlen_k": self.batch.most_keys,
        }

    def with_scoring(self, scoring: Scoring, positions: Positions) -> "Attention":
        return Attention(self.sizes, self.batch, scoring, self.memory, self.names, positions)

    def run_plainly(
        self, q: Tensor | None, k: Tensor | None, v: Tensor, qv: Tensor | None, out: Tensor | None
    ) -> Tensor | None:
        """The run of nearly every layer, with the least work on the host. Gives None for one that needs more."""
        if is_compiling() or self._number is None or self.narrows or self.memory.unused or explaining.get():
            return None
        try:
            key = eager_signature(v, q, k, qv, out, self._number, self.scale)
        except ODD_TYPE:  # an argument of an unusual type is left to the checks
            return None
        if key is None:  # a capture, which the wrapper must note
            return None
        call = {"q": q, "k": k, "v": v, "qv": qv, "out": out, **self._indexes}
        (recall(key, call) or self._prepare(key, call, self.scale, False)).run(call)
        return call["out"]  # type: ignore[no-any-return]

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
        lse: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """A repeated run is found under a key of its own, shorter than a call's, which vouches for `check` too."""
        call = {"q": q, "k": k, "v": v, "qv": qv, "out": out, "sinks": sinks, **self._indexes}
        call["q_descale"], call["k_descale"], call["v_descale"] = descales
        if lse is not None:
            call["lse"] = lse
        if descales[0] is not None and head_scales.differ_in_a_group(descales[0], self.sizes):
            call["q_descale"] = None
            return self._dispatch(call, scale, wants_lse, descales[0].expand(len(self.batch.keys), -1))
        if self._number is None or is_compiling() or explaining.get():
            return self._dispatch(call, scale, wants_lse)
        key = key_of(q, k, v, qv, out, lse, sinks, *descales, self._number, scale, wants_lse)
        (recall(key, call) or self._prepare(key, call, scale, wants_lse)).run(call)
        return call["out"], call.get("lse")

    def _prepare(self, key: int | None, call: Call, scale: float, wants_lse: bool) -> PreparedCall:
        self.check(call["q"], call["k"], call["v"], call["qv"])
        return prepare_under(key, call | self._options(scale, wants_lse))

    def _dispatch(
        self, call: Call, scale: float, wants_lse: bool, q_scales: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        self.check(call["q"], call["k"], call["v"], call["qv"])
        scoring, batch, score_mod = self.scoring, self.batch, self.scoring.score_mod
        if scoring.pos_encoding_mode == "ALIBI":
            if (slopes := self.positions.alibi_slopes) is None:
                slopes = self.memory.constant(("slopes", self.sizes.heads), self._standard_slopes)
            sees_no_later_key = self._causal or batch.most_queries <= 1
            is_alone = call["sinks"] is None and score_mod is None and q_scales is None
            if sees_no_later_key and is_alone and scoring.softmax is True:
                call["alibi_slopes"] = slopes
            else:
                score_mod = alibi.signed_bias(slopes, batch.shifts, score_mod)
        if q_scales is not None:
            score_mod = head_scales.scaling(q_scales, scoring.logits_soft_cap, score_mod)
        extension = self._extension if score_mod is scoring.score_mod else self._extension_with(score_mod)
        if q_scales is not None:
            extension["softcap"] = 0.0
        out, lse = (trace if is_compiling() else dispatch)({**call, **self._options(scale, wants_lse), **extension})
        if "alibi_slopes" in call and lse is not None:
            alibi.correct_lse(lse, call["alibi_slopes"], batch.shifts, batch.qo_indptr)
        return out, lse

    def _standard_slopes(self) -> Tensor:
        return alibi.standard_slopes(self.sizes.heads, self.memory.device)

    def _extension_with(self, score_mod: Callable[..., Any] | None) -> Call:
        """The options that few plans have."""
        scoring, mask = self.scoring, self.batch.mask
        q_positions, k_positions = self.positions.q_rope_offset, self.positions.k_rope_offset
        options: Call = {} if scoring.softmax is True else {"softmax": scoring.softmax}
        if scoring.pos_encoding_mode == "ROPE_LLAMA":
            options.update(rope=True, rope_theta=scoring.rope_theta, rope_scale=scoring.rope_scale)
            options.update(q_positions=q_positions, k_positions=k_positions)
        elif q_positions is not None or k_positions is not None:
            raise ValueError(
                f"{'k' if q_positions is None else 'q'}_rope_offset is given, but pos_encoding_mode is "
                f"{scoring.pos_encoding_mode!r}, so nothing is rotated. Plan with 'ROPE_LLAMA'."
            )
        mask_mods, starts = ((), None) if mask is None else ((mask.visible,), mask.starts)
        if scoring.mask_mod is not None:
            mask_mods, starts = (scoring.mask_mod, *mask_mods), None  # type: ignore[assignment]
        if score_mod is not None or mask_mods or scoring.block_mask is not None:
            options.update(hooks=GivenHooks(score_mod, mask_mods, scoring.block_mask), mask_starts=starts)
        return options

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
