"""The part of a log that a reader needs: around its first error, and its end."""

import mmap
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from stackbisect.redaction import redact
from stackbisect.report.visible import without_colours

_BEFORE, _AFTER, _END = 8, 24, 8
_LONGEST_LINE = 240
_WINDOW = 1 << 16
_CHUNK = 1 << 20
_MOST_FALSE_ALARMS = 2000
# A plain search for these is a hundred times as fast as the pattern, which then has the last word.
_HINTS = (
    b"rror",
    b"RROR",
    b"Traceback",
    b"atal",
    b"ATAL",
    b"FAIL",
    b"fault",
    b"undefined ",
    b"WARN",
)
_ERROR = re.compile(
    r"(?<![\w/.=-])(?:[Ee]rror|ERROR|[Ff]atal|FATAL)(?::| \d| at | in |\]| [A-Z])"
    r"|\b[A-Z]\w*Error(?::|$)|^Traceback|\bTraceback \(most|\bFAIL(?:ED)?\b|Segmentation fault"
    r"|undefined (?:reference|symbol)|NCCL WARN"
)


@dataclass(frozen=True)
class LogLine:
    """A gap has no `number`, and its `text` says how much is left out."""

    number: int | None
    text: str
    is_error: bool = False


@dataclass(frozen=True)
class Excerpt:
    lines: tuple[LogLine, ...]
    size: int

    @property
    def is_cut(self) -> bool:
        return any(line.number is None for line in self.lines)

    @property
    def has_error(self) -> bool:
        return any(line.is_error for line in self.lines)


def read_excerpt(log: Path, failed: bool) -> Excerpt:
    """The log of what passed has no error to look for, so it shows its start and its end."""
    with log.open("rb") as file:
        if not (size := log.stat().st_size):
            return Excerpt((), 0)
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            error = _first_error(content) if failed else None
            return Excerpt(tuple(_cut(content, error)), size)


def _first_error(content: mmap.mmap) -> int | None:
    """Where its line starts."""
    alarms = 0
    for start in range(0, len(content), _CHUNK):
        chunk = content[start : start + _CHUNK + max(map(len, _HINTS))]
        places = {hint: chunk.find(hint) for hint in _HINTS}
        while places := {hint: at for hint, at in places.items() if at >= 0}:
            hint = min(places, key=places.__getitem__)
            at = start + places[hint]
            begin, end = content.rfind(b"\n", 0, at) + 1, _line_end(content, at)
            near = _plain(content[max(begin, at - _LONGEST_LINE) : min(end, at + _LONGEST_LINE)])
            if content[begin : begin + 2] != b"$ " and _ERROR.search(near):
                return begin
            if (alarms := alarms + 1) > _MOST_FALSE_ALARMS:
                return None
            places[hint] = chunk.find(hint, min(end, at + _LONGEST_LINE) - start)
    return None


def _cut(content: mmap.mmap, error: int | None) -> Iterator[LogLine]:
    if error is None:
        spans = [(0, _BEFORE), (_lines_back(content, len(content), _AFTER), _AFTER)]
    else:
        spans = [
            (_lines_back(content, error, _BEFORE), _BEFORE + 1 + _AFTER),
            (_lines_back(content, len(content), _END), _END),
        ]
    at, number = 0, 1
    for start, length in spans:
        if start > at:
            skipped = _count_lines(content, at, start)
            yield LogLine(None, f"{skipped:,} line{'s' * (skipped > 1)} left out")
            at, number = start, number + skipped
        for _ in range(length):
            if at >= len(content):
                return
            end = _line_end(content, at)
            yield LogLine(number, _shown(content[at : min(end, at + _WINDOW)]), at == error)
            at, number = end + 1, number + 1


def _line_end(content: mmap.mmap, at: int) -> int:
    end = content.find(b"\n", at)
    return len(content) if end < 0 else end


def _lines_back(content: mmap.mmap, at: int, lines: int) -> int:
    for _ in range(lines):
        at = content.rfind(b"\n", 0, max(at - 1, 0)) + 1
    return at


def _count_lines(content: mmap.mmap, start: int, stop: int) -> int:
    chunks = range(start, stop, _CHUNK)
    return sum(content[at : min(at + _CHUNK, stop)].count(b"\n") for at in chunks)


def _plain(line: bytes) -> str:
    return without_colours(line.decode(errors="replace")).rstrip("\r")


def _shown(line: bytes) -> str:
    """Masked before it is cut, since half a URL would no longer look like one."""
    text = redact(_plain(line))
    if len(text) <= _LONGEST_LINE:
        return text
    error = _ERROR.search(text)
    start = max(error.start() - _LONGEST_LINE // 3, 0) if error else 0
    stop = start + _LONGEST_LINE
    return f"{'… ' * (start > 0)}{text[start:stop]}{' …' * (stop < len(text))}"
