"""Reads registers, spills and the hot loop out of the assembly that Triton makes for AMD GPUs."""

import re

from .sass import Instruction, Kernel

_BITS = {"ubyte": 8, "sbyte": 8, "ushort": 16, "sshort": 16, "short": 16, "dword": 32}
_BITS |= {f"dwordx{count}": 32 * count for count in (2, 3, 4)}


class AmdKernel(Kernel):
    """An instruction's address is its line in the listing, and the registers are vector ones."""

    @staticmethod
    def is_spill(i: Instruction) -> bool:
        return i.opcode.startswith("scratch_") or "Folded" in i.operands

    @staticmethod
    def is_branch(i: Instruction) -> bool:
        return i.opcode.startswith(("s_branch", "s_cbranch"))

    @staticmethod
    def load_bits(i: Instruction) -> int | None:
        load = re.match(r"(?:global|buffer|flat)_load_([a-z0-9]+)", i.opcode)
        return _BITS[load[1]] if load else None


def read_kernel(listing: str) -> Kernel:
    def stated(field: str) -> str:
        return re.findall(rf"^\s+\.{field}:\s+(\S+)$", listing, re.MULTILINE)[-1]

    lines = list(enumerate(listing.partition(".Lfunc_end")[0].splitlines()))
    labels = {line.partition(":")[0]: hex(number) for number, line in lines if line[:4] == ".LBB"}
    instructions = [
        Instruction(number, match[1], labels.get(match[2].strip(), match[2]))
        for number, line in lines
        if (match := re.match(r"\t([a-z]\w+)(.*)", line))
    ]
    resources = int(stated("vgpr_count")), int(stated("private_segment_fixed_size"))
    return AmdKernel(stated("name"), *resources, instructions)
