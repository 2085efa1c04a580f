import os
from unittest import mock

import pytest
import torch

HAS_GPU = torch.cuda.is_available()

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # or each of TRL's trainers reports to the hub

if not HAS_GPU:
    # Read when a kernel is defined, so it must be set before any test imports one.
    os.environ["TRITON_INTERPRET"] = "1"

# Tests run shards as threads, and torch 2.11 crashes or spins if two threads tell gloo's flight
# recorder of new groups at once. Its size is read on first use, so NCCL's and children's stay on.
with mock.patch.dict(os.environ, TORCH_FR_BUFFER_SIZE="0"):
    torch._C._distributed_c10d._dump_fr_trace()


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    """A file's tests share a process. So do all that may start Ray, which go first, being slow."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group("ray" if uses_ray(item) else item.path.stem))
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
    items.sort(key=uses_ray, reverse=True)


def uses_ray(item):
    return item.path.parent.name in ("serve", "soak")
