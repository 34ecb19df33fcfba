"""One call, checked and described: everything that a family of kernels may base its choices on."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias

from jitattn.core.dtypes import ITEM_BYTES, DType
from jitattn.core.options import OPTIONS, Op
from jitattn.core.variant import Variant

if TYPE_CHECKING:
    from torch import Tensor

# The arguments of a call, unchecked, by the names of their options. Every entry point reduces its own to this.
Call: TypeAlias = dict[str, Any]

# The bits of a block's state: the mask hook is true for some of its pairs, and false for some.
SOME_VISIBLE, SOME_HIDDEN = 1, 2


class BlockGrid(NamedTuple):
    """What a block mask's table covers. The table only saves work: the mask hook alone defines the result."""

    first_position: int  # of the queries in its first row
    end_position: int
    end_key: int
    row_shift: int  # a block has 2**row_shift positions and 2**key_shift keys
    key_shift: int
    forced_state: int = 0  # bits that count as set in every block


class Layout(NamedTuple):
    """A tensor without its contents. Strides count elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType  # or torch's name for another type

    @staticmethod
    def of(tensor: "Tensor") -> "Layout":
        return Layout(tuple(tensor.shape), tensor.stride(), str(tensor.dtype)[len("torch.") :])  # type: ignore[arg-type]

    def byte_strides(self) -> tuple[int, int, int]:
        """Between the requests (or pages), tokens and heads of ([batch,] tokens, heads, dim).

        A stride that is never stepped over may be anything, so it becomes 0. So does a packed tensor's first.
        """
        shape, strides, dtype = self
        item_bytes = 0 if 0 in shape else ITEM_BYTES[dtype]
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
    sms: int = 0
    stand_in: str = ""  # under JITATTN_ARCH, where `arch` is not the GPU's own: the name of its builds

    @property
    def build(self) -> str:
        return self.stand_in or self.arch


class Arguments:
    """Values by the names of their options. It holds those that are in use, and reads any other as its default.

    Python is slower to read the attributes of a SimpleNamespace.
    """

    def __init__(self, **values: Any) -> None:
        self.__dict__ = values

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Arguments) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({vars(self)})"

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...

    def replace(self, **changes: Any) -> Self:
        other = object.__new__(type(self))
        other.__dict__ = vars(self) | changes
        return other


for _option in OPTIONS.values():
    setattr(Arguments, _option.name, _option.default)


class Problem(Arguments):
    """Has the checked scalars of a call as attributes, with `causal` as a `window_right` of 0. A family may rely on:

    - tensors of tokens have last stride 1, and their addresses and other strides are multiples of
      `variant.alignment` bytes (the stride of an axis of size 1 means nothing, and may be anything). That is 16 for
      every family that does not name less in `Serves.alignment`;
    - there is at least one request and one row of q, but k and v may be empty;
    - `lse` is float32, and (batch, heads, tokens) or (heads, tokens);
    - a descale is there only if its own tensor is fp8. Descales and slopes are float32. Their layouts are
      (batch, kv_heads) and (batch, heads), with any strides, 0 among them; the tensor may have any shape that
      broadcasts to its layout;
    - with a page table, k and v are (pages, page_size, kv_heads, dim), and there is no cu_seqlens_k;
    - a page table of one axis lists the pages of all requests. cache_batch_idx then says where each request's begin, so
      it reads as a table whose rows are one entry apart. It comes with seqused_k;
    - a request's keys number seqused_k[b] - cache_leftpad[b]. Without seqused_k, take the difference of cu_seqlens_k,
      and without both, the capacity of a row of k or of the page table;
    - hooks add `captured0` and so on, and a block mask adds `block_states`: uint8 (batch, heads, rows, columns).

    With `indices`, each token is a request of one query, and there is no `v`. `k` is (pages, slots, 1, width), and is
    packed if it is fp8. `indices` is (batch, topk), and the size of `topk_length` divides the batch. The tensors
    themselves may have other axes. `max_logits` is laid out like `lse`, and comes with it.

    A backward pass has the scalars and the tensors of its forward pass, `out` and `lse` among them, and neither `q` nor
    `k` is empty. `lse` is contiguous, is -inf in a row that sees nothing, and is absent with softmax=False. It adds:

    - `dout`, which is like any tensor of tokens but never expanded, and maybe `dlse`, which is laid out like `lse`.
      In rows that belong to no request, these and the results of the forward pass may hold NaN;
    - `dq`, `dk` and `dv`, which are contiguous and uninitialised. The family writes every row, with zeros in those that
      see nothing, that nothing sees, or that lie before or after all packed requests. But with seqused_q `dq` comes
      zeroed, and with seqused_k or cache_leftpad so do `dk` and `dv`;
    - with sinks, `dsinks`, which is laid out like `lse` and comes zeroed. Its sum over each head is the gradient. A
      row's share is `exp(sink - lse) * (dlse - dot(dout, out))`;
    - `deterministic`, which asks for the same bits on every run. It is no part of the variant.

    A backward family's `suits` and `limit` are also asked before the forward pass, when none of these tensors exist.

    An append writes `k` and `v`, which may have no rows, into `k_cache` and `v_cache` from `cache_seqlens` on, and the
    lengths after that into `new_seqlens`. With rotary tables it also fills `rotated_q`, but for its padding, from `q`.

    A merge takes outputs `v` of (tokens, [states,] heads, dim), base-2 LSEs `s`, and `v_other` and `s_other` or None.
    It writes `v_out` and `s_out`, but for the tokens at which `mask` is false. Its tensors may have any strides.

    A scatter takes the arguments of api/scatter.py, with any strides. `batch` counts its tokens, and is not 0.
    So it is with a projection and api/project.py, and with a rotation and api/rotate.py, whose `batch` counts its slots
    and may be 0.
    """

    op = Op.FORWARD
    variant: Variant
    device: Device
    layouts: Arguments  # of the tensors
    batch: int
    heads: int
    kv_heads: int
    max_seqlen_q: int  # the caller's word, which may be far too high or too low
    max_seqlen_k: int
    numbers: tuple[bool | int | float, ...] = ()  # that the hooks read
    block_grid: BlockGrid | None = None
    is_aligned = True  # false outside attention, for a tensor whose address is no multiple of 8 channels
    memo: dict[Any, Any] | None = None  # shared by problems that differ only in sizes: see families/memo.py

    def replace(self, **changes: Any) -> Self:
        other = super().replace(**changes)
        vars(other).pop("memo", None)
        return other

    @property
    def key_capacity(self) -> int:
        """The length of a request that states none."""
        table: Layout | None = self.layouts.page_table
        if table is None:
            keys: Layout = self.layouts.k
            return keys.shape[-3]
        return table.shape[1] * self.variant.page_size if len(table.shape) == 2 else self.max_seqlen_k

    @property
    def usable_sms(self) -> int:
        sms: int = self.device.sms - self.sm_margin
        return sms if sms > 0 else 1
