"""How a weight is stored: in a checkpoint, and on the device.

    a checkpoint's tensors --readers/--> Quantized --assembly.py--> Weight --> the kernels
    a 16-bit tensor ------rounding.py-->

`Quantized` (`quantized.py`) is plain and unpacked, and exists only while one layer loads. `Weight`
(`weight.py`) is packed, and is all that the blocks see. LoRA runs beside it and never looks inside.
"""
