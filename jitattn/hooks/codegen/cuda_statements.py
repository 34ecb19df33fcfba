"""How CUDA spells a hook's statements. templates/cuda/common/hooks/ has what they call."""

import math
import struct

from jitattn.hooks.codegen.emitter import Emitted, Emitter, Flag, Step
from jitattn.hooks.ir import analysis
from jitattn.hooks.ir.graph import Hooks, Node
from jitattn.hooks.ir.operations import CARRIERS, Type

CUDA_TYPES: dict[Type, str] = {"bool": "bool", "int32": "int", "int64": "i64", "float32": "float"}


class CudaEmitter(Emitter):
    """The key is `first_key + offset`, where kernels pass a constant as the offset."""

    language = 0
    statement = "[[maybe_unused]] const auto {} = {};".format
    parameter = "p.{}".format
    where = "{} ? {} : {}".format
    helper_prefix = "hook::"

    def __init__(self, hooks: Hooks) -> None:
        super().__init__(hooks)
        self._slopes = analysis.slopes(hooks)
        self._per_pair = self._per_key & analysis.depending_on(hooks, "score", "h", "q_idx")

    def constant(self, node: Node) -> str:
        if node.type != "float32":  # C++ has no literal for the least integer
            value = int(node.literal or 0)
            return f"{CUDA_TYPES[node.type]}({value})" if value > -(2**63) else f"i64({value + 1}) - 1"
        if math.isfinite(float(node.literal or 0)):
            return f"{node.literal}f"
        return f"__uint_as_float({struct.unpack('I', struct.pack('f', float(node.literal or 0)))[0]:#x})"

    def cast(self, value: str, type: Type) -> str:
        return f"{CUDA_TYPES[type]}({value})"

    def load(self, index: int, steps: list[Step], is_inside: Flag) -> str:
        address, dtype = self._tensor(index)
        if is_inside and index in self._per_pair:
            for place, _, stride in steps:
                address = self._let(self.helper("advanced", address, place, stride))
            return self.helper(f"load_{dtype}", address, is_inside)
        if steps:
            is_empty = " || ".join(f"!{step.size}" for step in steps)
            address = self._let(self.helper("origin", address, is_empty, self.parameter("counters")))
        for place, size, stride in steps:
            address = self._let(self.helper("advanced", address, self.helper("clamped", place, size), stride))
        loaded = self._load_at(address, dtype)
        return self._or_nan(loaded, is_inside) if CARRIERS[dtype] == "float32" else loaded

    def _load_at(self, address: str, dtype: str) -> str:
        return self._let(self.helper(f"load_{dtype}", address, "hook::Always()"))

    def _emit(self, index: int) -> Emitted:
        emitted = super()._emit(index)
        if index not in self._slopes or self._hooks.nodes[index].type != "int32":
            return emitted
        first = self._let(self.helper("opaque", self._at_first_key(index)))
        return emitted._replace(text=self._apply("add" if self._slopes[index] > 0 else "sub", first, "offset"))

    def _at_first_key(self, index: int) -> str:
        name, type, sources, _ = self._hooks.nodes[index]
        if name == "kv_idx" or index not in self._per_key:
            return "first_key" if name == "kv_idx" else self._values[index].text
        operands = list(map(self._at_first_key, sources))
        return self._let(self.cast(operands[0], type)) if name == "cast" else self._apply(name, *operands)
