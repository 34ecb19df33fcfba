"""One call, checked and described: everything that a backend may base its choices on."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from jitattn.variant import ITEM_BYTES, Variant

if TYPE_CHECKING:
    from torch import Tensor

    from jitattn.hooks.tracing import Bound

T = TypeVar("T")


class Operands(NamedTuple, Generic[T]):
    """Every tensor that a call can have. `Operands[Tensor]` holds the tensors, `Operands[Layout]` describes them."""

    q: T  # (batch, tokens, heads, dim), or (tokens, heads, dim) with cu_seqlens_q
    k: T  # (batch or pages, tokens, kv_heads, dim), or (tokens, kv_heads, dim) with cu_seqlens_k
    v: T
    out: T  # shaped like q, with v's last size
    lse: T | None = None  # float32: (batch, heads, tokens), or (heads, tokens)
    qv: T | None = None
    cu_seqlens_q: T | None = None
    cu_seqlens_k: T | None = None
    seqused_q: T | None = None
    seqused_k: T | None = None  # also a cache's cache_seqlens, which counts the left padding
    page_table: T | None = None
    cache_batch_idx: T | None = None
    cache_leftpad: T | None = None
    q_descale: T | None = None
    k_descale: T | None = None
    v_descale: T | None = None
    sinks: T | None = None
    alibi_slopes: T | None = None


# The optional tensors of a call whose variant has extensions. Those that its hooks capture follow them.
EXTRA_TENSORS = (
    "mask_starts",  # (batch,): the mask hook hides no key before this one from any query of the request
    "block_states",  # uint8 (batch, heads, rows, columns): a block mask's table, with last stride 1
    "q_positions",  # (tokens,): where each packed query is rotated, in place of its position among the keys
    "k_positions",  # (batch,): where each request's first key is rotated, in place of 0
)

# The bits of a block's state: the mask hook is true for some of its pairs, and false for some.
SOME_VISIBLE, SOME_HIDDEN = 1, 2


class BlockGrid(NamedTuple):
    """What a block mask's table covers. The table only saves work: the mask hook alone defines the result."""

    first_position: int  # of the queries in its first row
    end_position: int
    end_key: int
    row_shift: int  # a block has 2**row_shift positions and 2**key_shift keys
    key_shift: int
    forced_state: int  # bits that count as set in every block


class Extras(NamedTuple):
    """What a call has beyond its operands. An ordinary call has none of it."""

    tensors: tuple[Any, ...] = ()  # EXTRA_TENSORS, and then the captured ones
    hooks: "Bound | None" = None
    softmax: bool = True
    block_grid: BlockGrid | None = None
    rope: tuple[float, float] | None = None  # theta and scale


class StateOperands(NamedTuple, Generic[T]):
    """The tensors of a merge: outputs of (tokens, [states,] heads, dim), and base-2 LSEs that lack the last axis."""

    v: T
    s: T
    v_other: T | None
    s_other: T | None
    v_out: T
    s_out: T
    mask: T | None = None  # (tokens,): where it is false, nothing is written


class Layout(NamedTuple):
    """A tensor without its contents. Strides count elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str  # torch's name for it, without the "torch."

    @staticmethod
    def of(tensor: "Tensor") -> "Layout":
        return Layout(tuple(tensor.shape), tensor.stride(), str(tensor.dtype).removeprefix("torch."))

    def byte_strides(self) -> tuple[int, int, int]:
        """Between the requests (or pages), tokens and heads of ([batch,] tokens, heads, dim): multiples of 16.

        A stride that is never stepped over may be anything, so it becomes 0. So does a packed tensor's first.
        """
        shape, strides, dtype = self
        item_bytes = 0 if 0 in shape else ITEM_BYTES[dtype]  # type: ignore[index]
        return (
            strides[0] * item_bytes if len(shape) == 4 and shape[0] > 1 else 0,
            strides[-3] * item_bytes if shape[-3] > 1 else 0,
            strides[-2] * item_bytes if shape[-2] > 1 else 0,
        )


@dataclass(frozen=True, slots=True)
class Device:
    kind: str  # torch's device type
    index: int = 0
    arch: str = ""  # the compile target, such as "sm_90a"; empty unless this is an NVIDIA GPU
    multiprocessors: int = 0


@dataclass(frozen=True, slots=True)
class Problem:
    """What a backend may rely on:

    - q, k, v, qv and out have last stride 1, and their addresses and other strides are multiples of 16 bytes
      (the stride of an axis of size 1 means nothing, and may be anything);
    - there is at least one request and one row of q, but k and v may be empty;
    - index tensors are int32 with last stride 1;
    - a descale is there only if its own tensor is fp8. Descales and slopes are float32. Their layouts are
      (batch, kv_heads) and (batch, heads), with any strides, 0 among them; the tensor may have any shape that
      broadcasts to its layout;
    - sinks are bfloat16, float16 or float32, with stride 1;
    - with a page table, k and v are (pages, page_size, kv_heads, dim), and there is no cu_seqlens_k;
    - a page table of one axis lists the pages of all requests. cache_batch_idx then says where each request's begin, so
      it reads as a table whose rows are one entry apart. It comes with seqused_k;
    - a request's keys number seqused_k[b] - cache_leftpad[b]. Without seqused_k, take the difference of cu_seqlens_k,
      and without both, the capacity of a row of k or of the page table.
    """

    variant: Variant
    device: Device
    layouts: Operands[Layout]
    batch: int
    heads: int
    kv_heads: int
    max_seqlen_q: int  # the caller's word, which may be far too high or too low: it steers speed, never the result
    max_seqlen_k: int
    scale: float
    softcap: float = 0.0
    window_left: int = -1  # -1: no limit. Both sides and the chunk are below 2**30.
    window_right: int = -1  # causal is 0
    chunk: int = 0
    num_splits: int = 1
    sm_margin: int = 0
    needs_gradients: bool = False

    # Only for a variant with extensions.
    captured: tuple[Layout, ...] = ()  # the tensors and the numbers that the hooks read
    numbers: tuple[bool | int | float, ...] = ()
    block_states: Layout | None = None  # an axis that requests or heads share has stride 0
    block_grid: BlockGrid | None = None
    rope: tuple[float, float] | None = None

    @property
    def key_capacity(self) -> int:
        """The length of a request that states none."""
        table = self.layouts.page_table
        if table is None:
            return self.layouts.k.shape[-3]
        return table.shape[1] * self.variant.page_size if len(table.shape) == 2 else self.max_seqlen_k


class AppendOperands(NamedTuple, Generic[T]):
    """The tensors of the step that writes new tokens into a cache. Attention follows it, and knows nothing of it."""

    k: T  # new keys, of the cache's dtype: (batch, tokens, kv_heads, dim), or packed with cu_seqlens_k_new
    v: T
    k_cache: T
    v_cache: T
    cache_seqlens: T  # the slot of each request's first new token
    new_seqlens: T  # a result: cache_seqlens plus the number of new tokens, for every request
    cu_seqlens_k_new: T | None = None
    page_table: T | None = None
    cache_batch_idx: T | None = None
    rotary_cos: T | None = None  # (positions, pairs), of q's dtype or float32; sin has the same shape and dtype
    rotary_sin: T | None = None
    rotary_seqlens: T | None = None
    q: T | None = None  # q and rotated_q are there exactly if the rotary tables are
    rotated_q: T | None = None  # a result: contiguous, of q's shape and dtype. Padding rows may be left unwritten.
    cu_seqlens_q: T | None = None


@dataclass(frozen=True, slots=True)
class AppendProblem:
    """Alignment and index tensors are as in `Problem`; the rotary tables promise only a last stride of 1.

    There is at least one request, but k, v and q may have no rows.
    """

    variant: Variant  # of the attention that follows
    device: Device
    layouts: AppendOperands[Layout]
    batch: int
    rotary_interleaved: bool = True
    queries_advance: bool = False  # query i is rotated at start + i; otherwise every query is rotated at the start
