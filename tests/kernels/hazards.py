"""Finds a miscompilation in Hopper's machine code that shows on a GPU only now and then.

A tensor-core instruction (GMMA) may take its left operand from four registers, and reads them some
time after it is issued. ptxas before CUDA 13.3 can reuse them before the wait that ends it.
"""

import re
import subprocess
import tempfile
from pathlib import Path

import triton

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(\S+) ?([^;]*);")
_WRITES_NO_REGISTER = ("ST", "LDGSTS", "RED", "BAR", "WARPSYNC")


def count_hazards(cubin):
    tool = triton.knobs.nvidia.cuobjdump.path
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [tool, "-sass", file.name]
        beside = {"PATH": str(Path(tool).parent)}  # where it finds nvdisasm
        listing = subprocess.check_output(command, text=True, env=beside)
    return count_in_listing(listing)


def count_in_listing(listing):
    code = [
        (int(at, 16), name, rest.split(", ")) for at, name, rest in _INSTRUCTION.findall(listing)
    ]
    assert code, "no instruction was recognised"
    places = {address: index for index, (address, _, _) in enumerate(code)}
    hazards = set()
    for start, (_, name, operands) in enumerate(code):
        if "GMMA" in name and (first := re.fullmatch(r"R(\d+)", operands[1])):
            in_use = range(int(first[1]), int(first[1]) + 4)
            for address, name, operands in _follow_until_a_wait(code, places, start + 1):
                written = re.fullmatch(r"R(\d+)", operands[0])
                if (
                    written
                    and int(written[1]) in in_use
                    and not name.startswith(_WRITES_NO_REGISTER)
                ):
                    hazards.add(address)
    return len(hazards)


def _follow_until_a_wait(code, places, start):
    """Every instruction that may run next, down both sides of each branch."""
    pending, seen = [start], set()
    while pending:
        index = pending.pop()
        if index in seen or index == len(code) or code[index][1].startswith("WARPGROUP.DEPBAR"):
            continue
        seen.add(index)
        yield code[index]
        _, name, operands = code[index]
        pending.append(index + 1)
        if name.startswith("BRA"):
            pending.append(places[int(operands[-1], 16)])
