"""loramux's kernels. They know tensors, not requests.

`interface.py` states each one's contract. `gpu/` implements them in Triton and `reference/` in
PyTorch. The references are what tests compare against, and the back end for every other device.
"""

import importlib.util

import torch

from loramux_kernels.interface import Kernels


def select_kernels(device: torch.device, prefers_invariant: bool = False) -> Kernels:
    """The Triton kernels on an NVIDIA GPU from Ampere on, and their references anywhere else."""
    if (
        device.type == "cuda"
        and torch.version.hip is None
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and importlib.util.find_spec("triton")
    ):
        from loramux_kernels import gpu
        from loramux_kernels.gpu.invariant import INVARIANT

        return INVARIANT if prefers_invariant else gpu
    from loramux_kernels import reference

    return reference
