import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # or each of TRL's trainers reports to the hub

if not HAS_GPU:
    # Read when a kernel is defined, so it must be set before any test imports one.
    os.environ["TRITON_INTERPRET"] = "1"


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
