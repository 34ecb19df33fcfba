"""The binding as another framework calls it: by name, with NumPy arrays on a CPU and CuPy arrays on a GPU."""

import ctypes
from importlib.util import find_spec

import pytest
import torch
import tvm_ffi

import jitattn.binding  # noqa: F401
from tests.api.wrappers.batches import ints, workspace

PLAN = tvm_ffi.get_global_func("batch_prefill_with_kv_cache_plan")
RUN = {kind: tvm_ffi.get_global_func(f"batch_prefill_with_{kind}_kv_cache_run") for kind in ("ragged", "paged")}


def foreign(value):
    """An array of the other framework over the same memory. tvm-ffi's own stands in where it has none."""
    if not torch.is_tensor(value):
        return value
    if value.dtype in (torch.bfloat16, torch.float8_e4m3fn) or (value.is_cuda and not find_spec("cupy")):
        return tvm_ffi.from_dlpack(value)
    return pytest.importorskip("cupy").from_dlpack(value) if value.is_cuda else value.numpy()


class Caller:
    """Holds each function's arguments by name, in their order."""

    def __init__(self, batch, kind, size=64, rows=0):
        self.batch, self.kind, device = batch, kind, batch.device
        spaces = {"float_workspace": workspace(device, size), "int_workspace": workspace(device, size)}
        indptr = batch.kv_indptr if kind == "ragged" else batch.page_indptr
        q = batch.q(rows)
        self.planning = spaces | {"page_locked": workspace("cpu", size), "qo_indptr": batch.qo_indptr}
        self.planning |= {"kv_indptr": indptr, "kv_len_arr": ints(batch.keys), "total_num_rows": len(q)}
        self.planning |= {"batch_size": len(batch.lengths), "num_qo_heads": batch.heads, "num_kv_heads": batch.kv_heads}
        self.planning |= {"page_size": 1 if kind == "ragged" else batch.page_size, "enable_cuda_graph": bool(rows)}
        self.planning |= {"head_dim_qk": batch.head_dim, "head_dim_vo": batch.head_dim_v, "causal": False}

        self.running = spaces | {"plan_info": None, "q": q}
        tables = {"qo_indptr": batch.qo_indptr, "kv_indptr": indptr}
        if kind == "ragged":
            self.running |= dict(zip("kv", batch.ragged(), strict=True))
        else:
            self.running["cache"] = batch.cache()
            tables |= {"indices": batch.indices, "last_page_len": batch.last_page_len}
        self.running |= {name: table.to(device) for name, table in tables.items()}
        self.running |= {"q_rope_offset": None, "k_rope_offset": None}
        self.running["o"] = q.new_full((len(q), batch.heads, batch.head_dim_v), torch.nan)
        self.running["lse"] = q.new_full(q.shape[:2], torch.nan, dtype=torch.float32)
        self.running |= {"mask": 0, "encoding": 0, "layout": int(batch.layout == "HND"), "window_left": -1}

    def plan(self, stream=None, **changes):
        self.running["plan_info"] = PLAN(*map(foreign, (self.planning | changes).values()), stream)
        return self

    def run(self, *extras, stream=None, **changes):
        given = self.running | changes
        assert len(given) == len(self.running)
        assert RUN[self.kind](*map(foreign, (*given.values(), *extras)), stream) is None
        return given["o"], given["lse"]


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_and_rank", ctypes.c_int32 * 3),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
    )


_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Offset:
    """Exports a contiguous tensor as TVM does: from its pool's address, with a byte offset and null strides."""

    def __init__(self, tensor):
        assert tensor.is_contiguous()
        self.array = foreign(tensor)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **_):
        capsule = self.array.__dlpack__()
        header = DLTensor.from_address(_pointer_of(capsule, b"dltensor"))
        header.data, header.byte_offset, header.strides = header.data - 4096, 4096, None
        return capsule


class _Any(ctypes.Structure):
    _fields_ = (("type_index", ctypes.c_int32), ("padding", ctypes.c_int32), ("value", ctypes.c_int64))


def call_as_from_c(function, *arguments):
    """Passes each `Offset` as a bare `DLTensor*`, which no object owns."""
    none, integer, bare_tensor, array = 0, 1, 7, 71
    capsules, packed = [], (_Any * len(arguments))()
    for slot, argument in zip(packed, arguments, strict=True):
        if isinstance(argument, Offset):
            capsules.append(argument.__dlpack__())
            slot.type_index, slot.value = bare_tensor, _pointer_of(capsules[-1], b"dltensor")
        elif isinstance(argument, tvm_ffi.Array):
            slot.type_index, slot.value = array, argument.__chandle__()
        else:
            slot.type_index, slot.value = none if argument is None else integer, argument or 0
    library = ctypes.CDLL(tvm_ffi.libinfo.find_libtvm_ffi())
    assert not library.TVMFFIFunctionCall(
        ctypes.c_void_p(function.__chandle__()), packed, len(packed), ctypes.byref(_Any())
    )
