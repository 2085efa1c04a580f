"""Tiny bases in the quantised formats that people download, with adapters and PEFT's answers.

Beside each base lies its twin, the same weights dequantised to float32. Every answer is PEFT's on
the twin. A base is named FAMILY-FORMAT, and is built when a test first asks for it.
"""

from tests.zoo.quantized.build import BASES, TWIN, cached_quantized_zoo

__all__ = ["BASES", "TWIN", "cached_quantized_zoo"]
