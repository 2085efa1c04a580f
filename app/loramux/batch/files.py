"""A batch's two files. The output is the only state: a run does the lines that it lacks.

What must be known of every line is in a temporary SQLite file, so memory does not grow with them.
"""

import codecs
import fcntl
import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import starmap
from pathlib import Path
from typing import BinaryIO, TextIO

import orjson

from loramux.batch.lines import ID_PREFIX, MAX_LINE_LENGTH, Line, number_lines
from loramux.errors import LoramuxError, RequestError

_LINE_START = f'{{"id":"{ID_PREFIX}'.encode()
_ONE_DOCUMENT = re.compile(r"\s*(\[\s*\{|\{\s*\n)")


@contextmanager
def open_batch(input_path: Path, output_path: Path) -> Iterator["BatchFiles"]:
    try:
        with ExitStack() as stack:
            if input_path.exists() and not input_path.is_file():
                raise RequestError(f"{input_path} must be a file, since it is read twice")
            requests = stack.enter_context(
                input_path.open(encoding="utf-8-sig", errors="surrogateescape")
            )
            if "\0" in (start := requests.read(100)):
                raise RequestError(f"{input_path} is not text in UTF-8")
            if _ONE_DOCUMENT.match(start):
                raise RequestError(
                    f"{input_path} is a JSON list, or is indented. Write each request on one line, "
                    "as `jq -c` does, with no list around them"
                )
            answers = stack.enter_context(output_path.open("a+b"))
            try:
                fcntl.flock(answers, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise RequestError(f"Another run is writing {output_path}") from None
            yield BatchFiles(requests, answers, stack.enter_context(closing(sqlite3.connect(""))))
            os.fsync(answers.fileno())
    except (OSError, sqlite3.Error) as error:
        raise LoramuxError(f"The batch's files cannot be read or written: {error}") from None


class BatchFiles:
    def __init__(self, requests: TextIO, answers: BinaryIO, index: sqlite3.Connection) -> None:
        self._requests, self._answers, self._index = requests, answers, index
        self.num_lines = self.num_answered = self.num_failed = 0
        index.execute("PRAGMA cache_size = -1024")  # KiB
        index.execute("CREATE TABLE unanswered (id PRIMARY KEY) WITHOUT ROWID")
        index.execute("CREATE TABLE first_use (custom_id PRIMARY KEY, number) WITHOUT ROWID")
        for line in self._read_requests():
            self.num_lines += 1
            index.execute("INSERT INTO unanswered VALUES (?)", [line.id])
            use = repr(line.custom_id), line.number
            index.execute("INSERT OR IGNORE INTO first_use VALUES (?, ?)", use)
        self._read_answers()

    def unanswered(self) -> Iterator[Line]:
        for line in self._read_requests():
            if self._select("1 FROM unanswered WHERE id = ?", line.id):
                first = self._select(
                    "number FROM first_use WHERE custom_id = ?", repr(line.custom_id)
                )
                if line.custom_id is not None and first != line.number:
                    fault = f"Line {first} has the custom_id {line.custom_id!r} already"
                    line = line._replace(custom_id=None, fault=fault)
                yield line

    def write(self, answer: bytes, has_failed: bool) -> None:
        self._answers.write(answer)
        self._answers.flush()
        self.num_answered += 1
        self.num_failed += has_failed

    def _select(self, query: str, key: str) -> int | None:
        row = self._index.execute(f"SELECT {query}", [key]).fetchone()
        return row[0] if row else None

    def _read_requests(self) -> Iterator[Line]:
        self._requests.seek(0)
        return starmap(Line.parse, number_lines(iter(self._read_line, "")))

    def _read_line(self) -> str:
        """Of one that is too long, only the beginning."""
        text = rest = self._requests.readline(2 * MAX_LINE_LENGTH)
        while rest and not rest.endswith("\n"):
            rest = self._requests.readline(2**20)
        return text

    def _read_answers(self) -> None:
        """Cut off the half line that a kill leaves. Change no file that is not this input's."""
        self._answers.seek(0)
        for number, saved in enumerate(self._answers, 1):
            content = saved.removeprefix(codecs.BOM_UTF8).strip()  # people delete lines by hand
            if not saved.endswith(b"\n") and _LINE_START.startswith(content[: len(_LINE_START)]):
                self._answers.truncate(self._answers.tell() - len(saved))
                break
            if not content:
                continue
            try:
                answer = orjson.loads(content)
                is_ours = self._index.execute("DELETE FROM unanswered WHERE id = ?", [answer["id"]])
                self.num_failed += answer["error"] is not None
            except (ValueError, TypeError, KeyError, sqlite3.ProgrammingError):
                is_ours = None
            if not (is_ours and is_ours.rowcount):
                raise RequestError(
                    f"Line {number} of {self._answers.name} answers no line of "
                    f"{self._requests.name} as it is now. Delete the output, or choose another"
                )
            self.num_answered += 1
