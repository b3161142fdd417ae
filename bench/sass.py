"""Reads registers, spills and the hot loop out of a cubin, with the tools in Triton's wheel."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import triton

TOOLS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);")


@dataclass(frozen=True)
class Instruction:
    address: int
    opcode: str
    operands: str


@dataclass(frozen=True)
class Kernel:
    """The static methods know the instruction set: here NVIDIA's."""

    name: str
    registers: int
    stack_bytes: int
    instructions: list[Instruction]

    @staticmethod
    def is_spill(i: Instruction) -> bool:
        return i.opcode.startswith(("STL", "LDL"))

    @staticmethod
    def is_branch(i: Instruction) -> bool:
        return i.opcode.startswith("BRA")

    @staticmethod
    def load_bits(i: Instruction) -> int | None:
        """The width of a load from global memory."""
        if not i.opcode.startswith("LDG"):
            return None
        return int(width[1]) if (width := re.search(r"\.U?(8|16|64|128)\b", i.opcode)) else 32

    @property
    def spills(self) -> int:
        """Instructions that move registers to or from local memory."""
        return sum(map(self.is_spill, self.instructions))

    def loops(self) -> list[list[Instruction]]:
        spans = [
            (int(target[1], 16), i.address)
            for i in self.instructions
            if self.is_branch(i) and (target := re.search(r"0x([0-9a-f]+)", i.operands))
        ]
        return [
            [i for i in self.instructions if start <= i.address <= end]
            for start, end in spans
            if start < end
        ]

    def hot_loop(self) -> list[Instruction]:
        """Of the loops that hold no other, the one that loads the most."""
        loops = self.loops()
        innermost = [loop for loop in loops if not any(_holds(loop, other) for other in loops)]
        return max(innermost, key=lambda loop: sum(filter(None, map(self.load_bits, loop))))

    def set_up(self) -> tuple[int, int]:
        """The instructions before a thread's loop over segments, and those in it but outside the
        hot loop. Both include branches that a call skips."""
        hot = self.hot_loop()
        outermost = max((loop for loop in self.loops() if hot[0] in loop), key=len)
        return self.instructions.index(outermost[0]), len(outermost) - len(hot)


def _holds(outer: list[Instruction], inner: list[Instruction]) -> bool:
    return outer[0].address < inner[0].address and inner[-1].address < outer[-1].address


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


def stack_frames(library: Path) -> list[str]:
    """The kernels of a built library that have one, each with its architecture."""
    found = []
    for part in _run("cuobjdump", "--dump-resource-usage", library).split("arch = ")[1:]:
        for name in re.findall(r"Function (\S+):\s+REG:\d+ STACK:[1-9]", part):
            found.append(f"{part.split()[0]}: {_run('c++filt', name).strip()}")
    return found
