"""Checks of a call's arguments. They read metadata alone, and each error names the argument, its value and the fix."""

import math

from torch import Tensor

from jitattn.core.dtypes import FP8, ITEM_BYTES, out_dtype_for
from jitattn.core.options import DESCALE, INDEXES, OFFSETS, PER_REQUEST, names_of
from jitattn.core.problem import Call, Layout
from jitattn.core.scalars import LARGEST_LIMIT
from jitattn.core.variant import Variant
from jitattn.dispatch.reader import Reader
from jitattn.dispatch.spellings import KVCACHE, PLAIN, PLANNED

_INT32 = frozenset(names_of(OFFSETS, PER_REQUEST, INDEXES))
_DESCALES = frozenset(names_of(DESCALE))
_ENTRIES_BEYOND_THE_BATCH = dict.fromkeys(names_of(PER_REQUEST), 0) | dict.fromkeys(names_of(OFFSETS), 1)
_RARE = frozenset(("sinks", "alibi_slopes", "k_new", "v_new", "rotary_cos", "rotary_sin"))


class Checker(Reader):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        # The tensors that give the shapes of queries and of keys.
        self.q = "qv" if self.options.only_qv and call.get("q") is None else "q"
        self.k = "v" if self.options.only_qv and call.get("k") is None else "k"
        if self.options.only_qv and "qv" not in self.layouts:
            raise ValueError("only_qv is True, but qv is None. Pass qv.")
        self._require(self.q, self.k, "v")
        self.out_dtype = out_dtype_for(self.layouts[self.q].dtype)
        self._like_out: list[str] = [field for field in ("qv", "out") if field in self.layouts]
        self._by_request = [each for each in _ENTRIES_BEYOND_THE_BATCH.items() if each[0] in self.layouts]
        self._descales = [field for field in self.layouts if field in _DESCALES]
        self._has_rare = not _RARE.isdisjoint(self.layouts) or self.options.rope or not self.options.softmax

    def check(self, *, sizes_only: bool = False) -> None:
        """Adds the numbers of requests and heads to `options`.

        `sizes_only` leaves out what another call of the layer has passed: see layers.py for what they have in common.
        """
        layouts, options = self.layouts, self.options
        if not sizes_only:
            self._check_queries()
            self._check_dtypes()
            self._check_keys()
        q, k, v = layouts[self.q].shape, layouts[self.k].shape, layouts["v"].shape
        if v != k and v[:-1] != k[:-1]:
            raise self._bad_shape("v", f"that of {self.names['k']}, {k}, but for its last size")
        if not sizes_only:
            options.heads, options.kv_heads = self._heads()
        self.out_shape = q if q[-1] == v[-1] else q[:-1] + v[-1:]
        for field in self._like_out:
            if layouts[field].shape != self.out_shape:
                raise self._bad_shape(
                    field, f"{self.out_shape}: {self.names['q']}'s, with {self.names['v']}'s head size"
                )
        batch = layouts["cu_seqlens_q"].shape[0] - 1 if "cu_seqlens_q" in layouts else q[0]
        self.batch = options.batch = batch
        self.capacity = self._capacity(k)  # the most keys that a request can have
        for field, more in self._by_request:
            if layouts[field].shape != (batch + more,):
                raise self._bad_shape(field, f"({batch + more},): one entry for each request{', and one more' * more}")
        for field in self._descales:
            self._check_descale(field, (batch, options.kv_heads))
        if self._has_rare or options.cache_seqlen:
            self._check_per_head()
            self._check_append()
            self._check_rotary()
            self._check_scoring()

    def _check_rank(self, field: str, offsets: str) -> None:
        """A tensor is packed exactly if its offsets are given."""
        rank = len(self.layouts[field].shape)
        if offsets in self.layouts:
            if rank != 3:
                raise self._bad_shape(field, f"(tokens, heads, dim), as {offsets} is given")
        elif rank != 4:
            fix = f" Packed tokens need {offsets}." if rank == 3 else ""
            raise self._bad_shape(field, "(batch, tokens, heads, dim)", fix)

    def _check_queries(self) -> None:
        self._check_rank(self.q, "cu_seqlens_q")
        if (offsets := self.layouts.get("cu_seqlens_q")) and (len(offsets.shape) != 1 or not offsets.shape[0]):
            raise self._bad_shape("cu_seqlens_q", "(batch + 1,)")

    def _check_dtypes(self) -> None:
        layouts = self.layouts
        dtype, kv_dtype = layouts[self.q].dtype, layouts[self.k].dtype
        if dtype not in ITEM_BYTES:
            raise self._bad_dtype(self.q, "bfloat16, float16, float32 or float8_e4m3fn", "bfloat16")
        if kv_dtype not in (dtype, FP8):
            raise self._bad_dtype(self.k, f"{self.names[self.q]}'s torch.{dtype}, or float8_e4m3fn", dtype)
        for field, like in (("v", self.k), ("qv", self.q), ("k_new", self.k), ("v_new", "v")):
            if field in layouts and layouts[field].dtype != (wanted := layouts[like].dtype):
                raise self._bad_dtype(field, f"{self.names[like]}'s torch.{wanted}", wanted)
        if "out" in layouts and layouts["out"].dtype != self.out_dtype:
            raise TypeError(f"out has dtype torch.{layouts['out'].dtype}, but the result has torch.{self.out_dtype}.")
        for field, layout in layouts.items():
            if field in _INT32 and layout.dtype != "int32":  # type: ignore[comparison-overlap]
                raise self._bad_dtype(field, "torch.int32", "int32")

    def _check_keys(self) -> None:
        layouts, k = self.layouts, self.layouts[self.k].shape
        if "page_table" in layouts:
            if len(k) != 4 or not k[1]:
                raise self._bad_shape(self.k, f"(pages, page_size, heads, dim), as {self.names['page_table']} is given")
        elif self.options.entry in (PLAIN, PLANNED):
            self._check_rank(self.k, "cu_seqlens_k")
        elif len(k) != 4:
            raise self._bad_shape(self.k, "(batch, capacity, heads, dim)")

    def _heads(self) -> tuple[int, int]:
        layouts = self.layouts
        q, k = layouts[self.q].shape, layouts[self.k].shape
        for field in (self.q, self.k, "v"):
            if 0 in layouts[field].shape[-2:]:
                raise self._bad_shape(field, "of at least one head and one channel")
        if q[-2] % k[-2]:
            raise ValueError(
                f"{self.names[self.q]} has {q[-2]} heads, which is not a multiple of {self.names[self.k]}'s {k[-2]}. "
                "If your tensors are (batch, heads, tokens, dim), pass them with .transpose(1, 2)."
            )
        if q[-1] != k[-1] and "q" in layouts and "k" in layouts:
            raise ValueError(f"{self.names['k']} has head size {k[-1]}, but must have {self.names['q']}'s, {q[-1]}.")
        return q[-2], k[-2]

    def _capacity(self, k: tuple[int, ...]) -> int:
        layouts, batch, table = self.layouts, self.batch, self.layouts.get("page_table")
        if table is None and "cu_seqlens_k" in layouts:
            return k[0]
        if table is not None and len(table.shape) == 1 and self.options.entry == PLANNED:
            return min(k[1] * table.shape[0], LARGEST_LIMIT) if k[0] else 0
        if table is not None and len(table.shape) != 2:
            raise self._bad_shape("page_table", "(batch, pages)")
        field = self.k if table is None else "page_table"
        rows = layouts[field].shape[0]
        chosen_by_index = rows > 0 and "cache_batch_idx" in layouts
        if batch and rows != batch and not chosen_by_index:
            fix = " Cut it to the batch, or choose rows with cache_batch_idx." * (self.options.entry == KVCACHE)
            raise ValueError(f"{self.names[field]} has {rows} rows, but there are {batch} requests.{fix}")
        if not k[0]:
            return 0
        return k[1] if table is None else k[1] * table.shape[1]

    def _check_per_head(self) -> None:
        layouts, heads = self.layouts, self.options.heads
        if "alibi_slopes" in layouts:
            if layouts["alibi_slopes"].shape not in ((heads,), (self.batch, heads), (1, heads)):
                raise self._bad_shape("alibi_slopes", f"({heads},) or {(self.batch, heads)}")
            if layouts["alibi_slopes"].dtype != "float32":
                raise self._bad_dtype("alibi_slopes", "torch.float32", "float32")
        self._check_sinks()

    def _check_descale(self, field: str, full: tuple[int, int]) -> None:
        shape, _, dtype = self.layouts[field]
        rows, heads = (1, 1, *shape)[-2:]
        if len(shape) > 2 or rows not in (1, full[0]) or heads not in (1, full[1]):
            raise self._bad_shape(field, f"{full}, one entry for each request and KV head, or broadcast to that")
        if dtype != "float32":
            raise self._bad_dtype(field, "torch.float32", "float32")

    def _check_append(self) -> None:
        layouts, filled = self.layouts, self.options.cache_seqlen
        self._check_both_or_neither("k_new", "v_new")
        tokens = 0
        if "k_new" in layouts:
            if "k" not in layouts:
                raise ValueError("k is given, but k_cache is None, so there is nowhere to append it. Pass k_cache.")
            if filled is None and "seqused_k" not in layouts:
                raise ValueError("k and v are given, but cache_seqlens is None. Pass it, to say where they go.")
            self._check_rank("k_new", "cu_seqlens_k_new")
            rows = layouts["k_new"].shape[:1]
            if "cu_seqlens_k_new" not in layouts:
                tokens = layouts["k_new"].shape[1]
                rows = (self.batch, tokens)
            for field, cache in (("k_new", "k"), ("v_new", "v")):
                if layouts[field].shape != (wanted := (*rows, *layouts[cache].shape[2:])):
                    raise self._bad_shape(field, f"{wanted}, to be appended to {self.names[cache]}")
        if self.batch and (filled or 0) + tokens > self.capacity:
            facts = [f"cache_seqlens is {filled}"] * bool(filled) + [f"k has {tokens} new tokens"] * bool(tokens)
            raise ValueError(f"{' and '.join(facts)}, but a request has {self.capacity} slots. Use a larger cache.")

    def _check_rotary(self) -> None:
        layouts = self.layouts
        self._check_both_or_neither("rotary_cos", "rotary_sin")
        if "rotary_cos" not in layouts:
            return
        if "k_new" not in layouts or "q" not in layouts:
            raise ValueError("rotary_cos is given, but it rotates only q and the new keys. Pass q, k and v with it.")
        shape, _, dtype = layouts["rotary_cos"]
        head_dim, q_dtype = layouts["q"].shape[-1], layouts["q"].dtype
        if len(shape) != 2 or not shape[0] or not 0 < 2 * shape[1] <= head_dim or shape[1] % 8:
            raise self._bad_shape(
                "rotary_cos", f"(positions, rotary_dim / 2), where rotary_dim is a multiple of 16 up to {head_dim}"
            )
        if layouts["rotary_sin"].shape != shape:
            raise self._bad_shape("rotary_sin", f"rotary_cos's {shape}")
        if dtype not in (q_dtype, "float32"):
            raise self._bad_dtype("rotary_cos", f"q's torch.{q_dtype}, or float32", "float32")
        if layouts["rotary_sin"].dtype != dtype:
            raise self._bad_dtype("rotary_sin", f"rotary_cos's torch.{dtype}", dtype)

    def _check_scoring(self) -> None:
        layouts, options = self.layouts, self.options
        if not options.softmax and "sinks" in layouts:
            raise ValueError("sinks is given, but softmax is False, and a sink is a term of the softmax. Drop one.")
        if not options.softmax and options.return_softmax_lse:
            raise ValueError("softmax is False, so there is no LSE to return. Do not ask for it.")
        if not options.rope:
            return
        # Within these limits no pair turns more than 2**20 radians a token, which kernels hold in fixed point.
        for name, least in (("rope_theta", 1.0), ("rope_scale", 1e-6)):
            if (value := getattr(options, name)) < least:
                raise ValueError(f"{name} is {value}, but must be at least {least:g}.")
        if "qv" in layouts or layouts["q"].shape[-1] % 2:
            raise ValueError("pos_encoding_mode rotates pairs of channels, so it needs an even head size, and no MLA.")
        if "q_positions" in layouts and layouts["q_positions"].shape != layouts["q"].shape[:-2]:
            raise self._bad_shape("q_positions", layouts["q"].shape[:-2])


def layout_fault(tensor: Tensor, layout: Layout, variant: Variant) -> str | None:
    """Why a kernel cannot take this q, k, v or the like as it is."""
    shape, strides, dtype = layout
    if 0 in shape:
        return None
    if strides[-1] != 1 and shape[-1] != 1:
        return f"has strides {strides}, but its last stride must be 1"
    past, step = tensor.data_ptr() % 16, 16 // ITEM_BYTES[dtype]
    if not past and not math.gcd(*strides[:-1]) % step:  # the usual case, in the fewest steps
        return None
    if not (alignment := variant.alignment(dtype)):  # only torch serves it, and torch takes any address
        return None
    if past % alignment:
        return f"starts {past} bytes past a multiple of 16, but must be aligned to {alignment} bytes"
    for axis in range(len(shape) - 1):
        if strides[axis] * ITEM_BYTES[dtype] % alignment and shape[axis] != 1:
            return f"has strides {strides}, but they must keep each head aligned to {alignment} bytes"
    return None
