"""Flattens PTX into a listing in which every operand is a slot of a thread's register file."""

import ctypes
import re
import struct
from collections import ChainMap

# The first slots, in the order of `enum Slot` in csrc/machine.h.
SPECIAL = ("_", "%tid.x", "%ntid.x", "%laneid", *(f"%{name}.{axis}" for name in ("ctaid", "nctaid") for axis in "xyz"))

_STATEMENT = re.compile(r"\s*(?:([{}])|([\w$]+):(?!:)|([^;]*);)")
_INSTRUCTION = re.compile(r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", re.DOTALL)
_GLOBAL = re.compile(r"^\.global \.align \d+ \.b8 ([\w$]+)\[(\d+)\] = \{([^}]*)\}", re.MULTILINE)


def _offsets(parameters):
    """Each scalar is aligned to its own size."""
    end = 0
    for bits, name in re.findall(r"\.param \.[a-z](\d+)[^,]* (\w+_param_\d+)", parameters):
        size = int(bits) // 8
        end += -end % size + size
        yield name, end - size


class Program:
    """The first line of `listing` has the number of slots, and the values of those that are constants.

    Each further line has an opcode, the slot of its guard, whether that is negated, and its operands' slots.
    """

    def __init__(self, ptx, takes_one_struct):
        ptx = re.sub(r"//.*", "", ptx)
        entry, parameters, body = re.search(r"\.entry (\w+)\((.*?)\)[^{]*(.*)", ptx, re.DOTALL).groups()
        self.cluster_ctas = int(found[1]) if (found := re.search(r"\.reqnctapercluster (\d+)", ptx)) else 1
        self._constants, self._registers = {}, 0
        self._symbols = {f"{entry}_param_0": 0} if takes_one_struct else dict(_offsets(parameters))
        self._symbols |= dict.fromkeys(re.findall(r"\.extern \.shared .* (\w+)\[\]", ptx), 0)
        self._symbols |= dict.fromkeys(re.findall(r"__local_depot\d+", ptx), 0)
        self.tables = []  # such as those of libdevice
        for name, size, items in _GLOBAL.findall(ptx):
            self.tables.append(ctypes.create_string_buffer(bytes(map(int, items.split(","))), int(size)))
            self._symbols[name] = ctypes.addressof(self.tables[-1])

        instructions = [self._flattened(*instruction) for instruction in self._scoped(body)]
        values = [0] * len(SPECIAL) + list(self._constants)
        slots = len(values) + self._registers
        lines = [
            (opcode, guard % slots, negated, *(slot % slots for slot in rest))
            for opcode, guard, negated, *rest in instructions
        ]
        self.listing = "\n".join(" ".join(map(str, line)) for line in ((slots, *values), *lines))

    def _new_slot(self):
        """Registers count back from the end of the file."""
        self._registers += 1
        return -self._registers

    def _constant(self, value):
        return self._constants.setdefault(value % 2**64, len(SPECIAL) + len(self._constants))

    def _scoped(self, body):
        """Each instruction with the names that it sees. Inline assembly reuses labels and registers in braces."""
        names, instructions, at = ChainMap({name: slot for slot, name in enumerate(SPECIAL)}), [], 0
        while True:
            found = _STATEMENT.match(body, at)
            at, (brace, label, text) = found.end(), found.groups()
            if brace:
                names = names.new_child() if brace == "{" else names.parents
                if len(names.maps) == 1:
                    return instructions
            elif label:
                names[label] = self._constant(len(instructions))
            elif text.startswith(".reg"):
                for name in re.findall(r"[\s,]([%\w$]+)(?![<\w])", text):
                    names[name] = self._new_slot()
            elif text and not text.startswith("."):
                instructions.append((names, *_INSTRUCTION.match(text).groups()))

    def _flattened(self, names, negated, guard, opcode, operands):
        if opcode.startswith("mov.") and "{" in operands:
            opcode = ("unpack" if operands.startswith("{") else "pack") + opcode[3:]
        if opcode.startswith("shfl") and "|" not in operands:
            operands = operands.replace(",", "|_,", 1)
        if opcode.startswith("cp.async.c") and not re.search(r"\bskip\b", operands):
            opcode += ".sized"  # its last operand, if it has one, counts bytes and is no predicate
        operands = re.sub(r"\[([^],+]*)\]", r"[\1+0]", operands)  # an address is always two slots
        slots = [self._slot(names, word) for word in re.findall(r"[^\s,{}[\]|+]+", operands)]
        guard_slot = self._slot(names, guard) if guard else self._constant(1)
        return opcode, guard_slot, int(bool(negated)), *slots

    def _slot(self, names, word):
        if word in names:
            return names[word]
        if re.fullmatch(r"%[a-z]+\d+", word):  # of a range such as %r<300>, of which few may be in use
            names.maps[-1][word] = self._new_slot()
            return names[word]
        if word in self._symbols:
            return self._constant(self._symbols[word])
        if word[:2] in ("0f", "0F", "0d", "0D"):
            return self._constant(int(word[2:], 16))
        if re.fullmatch(r"-?\d+\.\d*", word):
            return self._constant(struct.unpack("<I", struct.pack("<f", float(word)))[0])
        return self._constant(int(word.removesuffix("U"), 0))
