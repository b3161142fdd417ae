"""Reads registers, spills and the hot loop out of a cubin, with the tools in Triton's wheel."""

import re
import subprocess
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import triton

TOOLS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);")
_PHILOX_MULTIPLIER = "-0x2daee0ad"  # 0xD2511F53, as the disassembler prints it


@dataclass(frozen=True)
class Instruction:
    address: int
    opcode: str
    operands: str


@dataclass(frozen=True)
class Kernel:
    name: str
    registers: int
    stack_bytes: int
    instructions: list[Instruction]

    @property
    def spills(self) -> int:
        """Instructions that move registers to or from local memory."""
        return sum(i.opcode.startswith(("STL", "LDL")) for i in self.instructions)

    def hot_loop(self) -> list[Instruction]:
        """Of the loops that hold no other, the one with the most Philox rounds."""
        spans = [
            (int(target[1], 16), i.address)
            for i in self.instructions
            if i.opcode.startswith("BRA") and (target := re.search(r"0x([0-9a-f]+)", i.operands))
        ]
        loops = [(start, end) for start, end in spans if start < end]
        bodies = [
            [i for i in self.instructions if start <= i.address <= end]
            for start, end in loops
            if not any(start < s and e < end for s, e in loops)
        ]
        return max(bodies, key=lambda body: sum(_PHILOX_MULTIPLIER in i.operands for i in body))


def load_widths(loop: list[Instruction]) -> Counter[int]:
    """How many global loads of each width in bits."""
    widths = (re.search(r"\.U?(8|16|64|128)\b", i.opcode) for i in loop if i.opcode[:3] == "LDG")
    return Counter(int(width[1]) if width else 32 for width in widths)


def _run(*command: str | Path, text: str | None = None) -> str:
    path = f"{TOOLS}:/usr/bin:/bin"  # cuobjdump looks for nvdisasm
    return subprocess.run(
        command, input=text, env={"PATH": path}, capture_output=True, text=True, check=True
    ).stdout


def read_kernels(cubin: Path) -> list[Kernel]:
    usage = _run("cuobjdump", "--dump-resource-usage", cubin)
    resources = {
        name: (int(registers), int(stack))
        for name, registers, stack in re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", usage)
    }
    kernels = []
    for listing in _run("cuobjdump", "--dump-sass", cubin).split("Function : ")[1:]:
        name = listing.split(maxsplit=1)[0]
        instructions = [
            Instruction(int(address, 16), opcode, operands)
            for address, opcode, operands in _INSTRUCTION.findall(listing)
        ]
        kernels.append(Kernel(_run("c++filt", name).strip(), *resources[name], instructions))
    return kernels
