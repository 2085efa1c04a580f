"""PTX that turns 4-bit codes into floats.

A 4-bit product has about four instructions for each weight before arithmetic, not memory, sets its
speed. Triton's own code for masks, shifts and casts takes more, since it handles a byte at a time.
`prmt a, b, s` does most of the work here: it builds a word from the eight bytes of a and b, chosen
by the four nibbles of s.

In a `decoder`, $2 holds two bytes, which is as many as a thread has side by side in a tensor core's
operand. $0 gets their lower nibbles' values in 16 bits, and $1 the upper ones'.
"""

import functools

import torch

from loramux_kernels.operands import E2M1

INTEGER_OFFSETS = {torch.bfloat16: 128.0, torch.float16: 1024.0}
"""From this number up, the type's last bit is worth 1. So ORing a code in adds it."""
_AND_THEN_OR = 0xEA  # the truth table of (a & b) | c, for `lop3`


@functools.cache
def decoder(table: tuple[float, ...] | None, dtype: torch.dtype) -> str:
    """Yields `table[code]`, or with no table `code + INTEGER_OFFSETS[dtype]`."""
    if table == E2M1 and dtype == torch.bfloat16:
        lines = _widen_to_bfloat16()
    else:
        lines = _look_up(table, dtype) if table else _add_offset(dtype)
    return "{ .reg .b32 a, b, c, d, low, high; cvt.u32.u16 a, $2; " + "; ".join(lines) + "; }"


def _add_offset(dtype: torch.dtype) -> list[str]:
    offsets = torch.tensor([INTEGER_OFFSETS[dtype]] * 2, dtype=dtype).view(torch.int32).item()
    return [
        "prmt.b32 a, a, 0, 0x4140",  # a byte to each half of the word
        f"lop3.b32 $0, a, 0x000f000f, {offsets}, {_AND_THEN_OR}",
        "shr.u32 a, a, 4",
        f"lop3.b32 $1, a, 0x000f000f, {offsets}, {_AND_THEN_OR}",
    ]


def _widen_to_bfloat16() -> list[str]:
    """An E2M1 code's bits become the sign, the last exponent bits and the first fraction bit.

    One multiplication shifts it by 12 and by 6; in float16 the two copies would overlap. A second,
    by 2**126, corrects the exponent's bias, for subnormals too.
    """
    lines = ["prmt.b32 a, a, 0, 0x4140", "mov.b32 c, 0x7e807e80", "mov.b32 d, 0x80008000"]
    for output, place in enumerate((0, 4)):
        lines += [
            f"and.b32 b, a, {0x000F000F << place}",
            f"mul.lo.u32 b, b, {(1 << 12 | 1 << 6) >> place}",
            "and.b32 b, b, 0x81c081c0",
            f"fma.rn.bf16x2 ${output}, b, c, d",
        ]
    return lines


def _look_up(table: tuple[float, ...], dtype: torch.dtype) -> list[str]:
    """A code's three low bits pick from each half of the table, and its top bit picks the half."""
    by_byte = torch.tensor(table, dtype=dtype).view(torch.uint8).view(16, 2).T.contiguous()
    words = dict(zip(("low", "high"), by_byte.view(torch.uint32).tolist(), strict=True))
    lines = [
        "shr.u32 b, a, 1",
        f"lop3.b32 b, b, 0x4444, 0x3210, {_AND_THEN_OR}",
        "and.b32 a, a, 0x7777",
    ]
    for register, (first, second, third, fourth) in words.items():
        lines += [
            f"prmt.b32 c, {first}, {second}, a",
            f"prmt.b32 d, {third}, {fourth}, a",
            f"prmt.b32 {register}, c, d, b",
        ]
    return [*lines, "prmt.b32 $0, low, high, 0x6240", "prmt.b32 $1, low, high, 0x7351"]


def _write_float32_decoder() -> str:
    """As a float32, 16 + code has the bytes 0x41, 0x80 | code << 3, 0 and 0."""
    lines = ["shl.b32 low, $8, 3", "shr.u32 high, $8, 1"]
    for half, word in enumerate(("low", "high")):
        lines.append(f"lop3.b32 {word}, {word}, 0x78787878, 0x80808080, {_AND_THEN_OR}")
        lines += [f"prmt.b32 ${4 * half + i}, {word}, 0x41000000, 0x7{i}44" for i in range(4)]
    return "{ .reg .b32 low, high; " + "; ".join(lines) + "; }"


FLOAT32_OFFSET = 16.0
TO_FLOAT32 = _write_float32_decoder()
"""From the four bytes of $8 to `code + FLOAT32_OFFSET`: lower nibbles in $0 to $3, then upper."""
