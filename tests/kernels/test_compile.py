"""The interpreter accepts code that the compiler does not, so compile as well."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels.compile_kernels import SHARED_BYTES
from tests.kernels.fixtures import gpu
from tests.kernels.hazards import count_in_listing


@pytest.mark.parametrize(
    ("architecture", "layouts"),
    [
        (90, ["fp8_blocks", "int4"]),
        *(pytest.param(each, [], marks=pytest.mark.slow) for each in SHARED_BYTES),
    ],
    ids=str,
)
@pytest.mark.timeout(1200)
def test_every_kernel_compiles_soundly_and_fits_the_cards_shared_memory(architecture, layouts):
    command = [sys.executable, "-m", "tests.kernels.compile_kernels", str(architecture), *layouts]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    run = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    built = json.loads(run.stdout)

    source = "".join(path.read_text() for path in Path(gpu.__file__).parent.glob("*.py"))
    assert {name for name, _, _ in built} == set(re.findall(r"def (\w+_kernel)\(", source))
    for name, shared_bytes, num_hazards in built:
        assert shared_bytes <= SHARED_BYTES[architecture] and not num_hazards, name


def test_a_register_reused_round_a_loop_before_the_wait_is_a_hazard():
    loop = """
        /*0010*/ LOP3.LUT R41, R2, 0xf000f, R3, 0xea, !PT ;
        /*0020*/ HGMMA.64x32x16.F32.BF16 R24, R40, gdesc[UR8], R24, gsb0 ;
        /*0030*/ {} ;
        /*0040*/ @P2 BRA 0x10 ;
        /*0050*/ WARPGROUP.DEPBAR.LE gsb0, 0x0 ;
    """
    assert count_in_listing(loop.format("NOP")) == 1
    assert count_in_listing(loop.format("WARPGROUP.DEPBAR.LE gsb0, 0x0")) == 0
