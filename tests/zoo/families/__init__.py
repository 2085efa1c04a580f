"""The zoo's second wing: today's families, each built apart when a test first asks for it.

Configs are spelled, and tensors named, as the published checkpoints have them. Windows, caps and
limits are shrunk until short prompts feel them.
"""

import pytest

from tests.zoo.families.bases import build_base
from tests.zoo.families.build import cached_family_zoo
from tests.zoo.families.configs import BASES, VARIANTS

ONE_OF_EACH = [pytest.param(name, marks=[pytest.mark.slow] * (name in VARIANTS)) for name in BASES]

__all__ = ["BASES", "ONE_OF_EACH", "build_base", "cached_family_zoo"]
