"""The chat formats. A new one is a file with a `ChatFormat`, and a place in `FORMATS`."""

import re

from loramux.text.chat.formats.fallback import FALLBACK
from loramux.text.chat.formats.gemma import GEMMA
from loramux.text.chat.formats.granite import GRANITE
from loramux.text.chat.formats.harmony import HARMONY
from loramux.text.chat.formats.hermes import HERMES
from loramux.text.chat.formats.interface import ChatFormat
from loramux.text.chat.formats.lfm2 import LFM2
from loramux.text.chat.formats.llama3 import LLAMA3
from loramux.text.chat.formats.mistral import MISTRAL, MISTRAL_LIST
from loramux.text.chat.formats.phi import PHI
from loramux.text.chat.formats.qwen_xml import QWEN_XML

FORMATS = (HARMONY, GEMMA, MISTRAL_LIST, MISTRAL, QWEN_XML, HERMES, LFM2, PHI, GRANITE, LLAMA3)
"""A format comes before any whose sign its templates also show."""
FORMATS_BY_NAME = {each.name: each for each in (*FORMATS, FALLBACK)}


def recognise_format(rendered_samples: str) -> ChatFormat | None:
    found = (each for each in FORMATS if re.search(each.sign, rendered_samples, re.DOTALL))
    return next(found, None)
