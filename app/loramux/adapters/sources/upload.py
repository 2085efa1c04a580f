"""An adapter whose files a client has sent over HTTP."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import BinaryIO

from loramux.adapters.files import MARKS, read_blocks, refusal, select_from_tree
from loramux.adapters.sources.source import Files


@dataclass(frozen=True)
class UploadSource:
    files: Mapping[str, bytes | BinaryIO]
    """By the client's file names, which only select among them: none becomes a path here."""
    label: str = "upload"

    def read_files(self) -> Files:
        files = {PurePosixPath(name.replace("\\", "/")): self.files[name] for name in self.files}
        if len(files) < len(self.files):
            raise refusal(self.label, "two of its files have the same path", "Send each once")
        # A browser sends a folder's files under the folder's name.
        folders = {path.parent for path in files if path.name in MARKS}
        outermost = [folder for folder in folders if folders.isdisjoint(folder.parents)]
        folder = outermost[0] if len(outermost) == 1 else PurePosixPath()
        for name in select_from_tree(files, folder, self.label):
            content = files[folder / name]
            file = io.BytesIO(content) if isinstance(content, bytes) else content
            file.seek(0)
            yield name, read_blocks(file)
