"""Build the zoo: python -m tests.zoo OUT [--seed N] [--only REGEX]"""

import argparse
from pathlib import Path

import transformers

from tests.zoo.build import build_zoo

parser = argparse.ArgumentParser(prog="python -m tests.zoo", description=__doc__)
parser.add_argument("out", type=Path, help="a new or empty folder")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--only", default="", help="build only the cases whose name matches this regex")
arguments = parser.parse_args()
if arguments.out.exists() and any(arguments.out.iterdir()):
    parser.error(f"{arguments.out} is not empty")
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
for entry in build_zoo(arguments.out, arguments.seed, arguments.only):
    print("refuse" if entry.case.refusal else "match ", entry.adapter)
