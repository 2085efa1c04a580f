"""From the text that a user gives as a source to the folder, hub repository or bucket it means."""

import os
import re
from pathlib import Path

from loramux.adapters.sources.folder import FolderSource
from loramux.adapters.sources.hub import HubSource
from loramux.adapters.sources.s3 import S3Source
from loramux.adapters.sources.source import Source
from loramux.errors import AdapterError

_S3_URL = re.compile(r"s3://[a-zA-Z0-9_.-]{1,255}(/[^?]*)?")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@.+)?")


def parse_source(text: str | Path) -> Source:
    """Read a source from someone trusted with the whole machine; for others, see `SourcePolicy`."""
    if isinstance(text, Path):
        return FolderSource(text.expanduser().absolute())
    if text.startswith("hf://"):
        return HubSource.parse(text)
    if _S3_URL.fullmatch(text):
        return S3Source(text)
    if "://" in text or not text or "\0" in text:
        raise AdapterError(
            f"The source {text!r} is not a folder, hf://owner/repository or s3://bucket/prefix",
            "source",
        )
    if is_hub_id(text) and not os.path.exists(text.partition("/")[0]):  # noqa: PTH110 - never raises
        return HubSource.parse(f"hf://{text}")
    return FolderSource(Path(os.path.expanduser(text)).absolute())  # noqa: PTH111 - likewise


def is_hub_id(text: str) -> bool:
    return _HUB_ID.fullmatch(text) is not None
