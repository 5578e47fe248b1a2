"""Gives a job's log in blocks of bounded size, however it was saved."""

import bz2
import codecs
import gzip
import lzma
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from io import BufferedReader
from itertools import islice
from pathlib import Path
from typing import Protocol

from zstandard import ZstdDecompressor, ZstdError

from stackbisect.model.errors import UsageError
from stackbisect.report.result import RESULT
from stackbisect.suite.main import RESULT_MARK
from stackbisect.system.pipes import open_input

_BLOCK = 1 << 20
_START = 1 << 16  # So much of a file shows its form.
_OVERLAP = 4096  # A line that is longer than a block is read in pieces that share this much.
_SNIFFED_BLOCKS, _SNIFFED_FILES = 64, 50
_LONGEST_RESULT = 4 << 20
_MOST_FILES = 100_000
_NAMED_AS_A_LOG = re.compile(r"\.(?:log|out|err)(?:\.\d+)?$|\.(?:gz|bz2|xz|zst)$")
_NOT_OF_LOGS = (RESULT, "journal.jsonl", "pyvenv.cfg", "conda-meta")
_OF_NCCL = re.compile(rb"NCCL (?:INFO|WARN) [A-Za-z]|OpType=[A-Z_]")
_OF_PACKAGES = re.compile(rb"Versions of relevant libraries:|\A(?:#.*\n)*[\w.-]+==\d")
_SAVED_RESULT = re.compile(rb'\s*\{\s*["\r](?:schema|job)["\r]')
_COLOUR = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")
_IN_JSON = re.compile(rb'": ?\[?"(?:[^"\\\n]|\\.){0,2000}?(?:NCCL (?:INFO|WARN) |\\n")')
# A carriage return ends a line's text, and leaves the file's line numbers as they are.
_UNESCAPED = {
    b"\\\\": b"/",
    b'\\"': b"'",
    b"\\n": b"\r",
    b"\\r": b"\r",
    b"\\t": b" ",
    b"\\/": b"/",
    b"\\u003c": b"<",
    b"\\u003e": b">",
    b"\\u003d": b"=",
    b"\\u0026": b"&",
    b"\\u001b": b"\x1b",
    b"\\u001B": b"\x1b",
}
_ESCAPE = re.compile(rb"\\(?:u00..|.)")
# This is a third of Docker's log, and every later search is faster without it.
_END_OF_DOCKERS = re.compile(rb'\\n", ?"stream": ?"std...", ?"time": ?"[^"]*"\}')
_QUOTES_END_TEXT = bytes.maketrans(b'"', b"\r")


class _Readable(Protocol):
    def read1(self, size: int, /) -> bytes: ...


@dataclass(frozen=True)
class Block:
    """Whole lines, without colours or JSON's quoting. `line` is the number of the first."""

    text: bytes
    line: int


class CutShortError(Exception):
    """A compressed file ends in the middle. All that came before has been given."""


def is_job_log(path: Path) -> bool:
    """Returns whether a file or a directory is to be read as a job's log."""
    if path.is_dir():
        files = () if any((path / it).exists() for it in _NOT_OF_LOGS) else _files_under(path)
        return any(_holds_a_log(it, False) for it in islice(files, _SNIFFED_FILES))
    return path.is_file() and _holds_a_log(path, bool(_NAMED_AS_A_LOG.search(path.name)))


def _holds_a_log(file: Path, is_named_so: bool) -> bool:
    """The name decides for a file that has both NCCL's lines and a list of packages, or neither."""
    has_lines, start = False, b""
    with suppress(UsageError, CutShortError):
        for block in islice(blocks_of(file), _SNIFFED_BLOCKS):
            start += block.text[: _START - len(start)]
            if _SAVED_RESULT.match(start):
                return False
            has_lines = has_lines or bool(_OF_NCCL.search(block.text))
            if has_lines and len(start) == _START:
                break
        if _ends_with_a_result(file):
            return False
    return is_named_so if has_lines == bool(_OF_PACKAGES.search(start)) else has_lines


def _ends_with_a_result(file: Path) -> bool:
    """Returns whether the file is the suite's output, which may hold NCCL's log too."""
    with file.open("rb") as stream:
        stream.seek(max(file.stat().st_size - _LONGEST_RESULT, 0))
        return RESULT_MARK.encode() in stream.read(_LONGEST_RESULT)


def files_of(path: Path) -> list[Path]:
    """Returns the file, or all those in a directory, such as one for each rank."""
    files = list(islice(_files_under(path), _MOST_FILES + 1)) if path.is_dir() else [path]
    if len(files) > _MOST_FILES:
        raise UsageError(f"{path} holds over {_MOST_FILES:,} files.", "Name one job's directory.")
    return files


def _files_under(directory: Path) -> Iterator[Path]:
    for folder, folders, names in os.walk(directory):
        folders.sort()
        yield from filter(Path.is_file, (Path(folder, name) for name in sorted(names)))


def blocks_of(file: Path) -> Iterator[Block]:
    line, is_json = 1, False
    try:
        with open_input(file) as raw:
            for text in _whole_lines(_as_utf8(_chunks(_decompressed(raw)))):
                is_json = is_json or bool(_IN_JSON.search(text, 0, _START))
                yield Block(_plain(text, is_json), line)
                line += text.count(b"\n")
    except (zlib.error, lzma.LZMAError, ZstdError, OSError) as error:
        if isinstance(error, OSError) and error.strerror:
            cause = f"{file} cannot be read: {error.strerror}."
            raise UsageError(cause, "Check the path.") from error
        cause = f"{file} is damaged at line {line} or soon after: {error}."
        raise UsageError(cause, "Fetch it again, or give it uncompressed.") from error


def _decompressed(raw: BufferedReader) -> _Readable:
    start = raw.peek(6)
    if start.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=raw)
    if re.match(rb"BZh[1-9]1A", start):
        return bz2.BZ2File(raw)
    if start.startswith(b"\xfd7zXZ"):
        return lzma.LZMAFile(raw)
    if start.startswith(b"\x28\xb5\x2f\xfd"):
        return ZstdDecompressor().stream_reader(raw, read_across_frames=True)
    return raw


def _chunks(stream: _Readable) -> Iterator[bytes]:
    """Yields the stream by the block. `read` would lose what came before a sudden end."""
    held = bytearray()
    try:
        while piece := stream.read1(_BLOCK):
            held += piece
            if len(held) >= _BLOCK:
                yield bytes(held)
                held.clear()
    except EOFError as error:
        yield bytes(held)
        raise CutShortError from error
    yield bytes(held)


def _as_utf8(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Converts the UTF-16 that PowerShell saves."""
    first = next(chunks)
    if re.match(rb"(?:[^\0]\0){8}", first):  # The end of such a file has no byte order mark.
        first = codecs.BOM_UTF16_LE + first
    if not first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        yield first.removeprefix(codecs.BOM_UTF8)
        yield from chunks
        return
    decoder = codecs.getincrementaldecoder("utf-16")("replace")
    yield decoder.decode(first).encode()
    yield from (decoder.decode(chunk).encode() for chunk in chunks)


def _whole_lines(chunks: Iterator[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        text = rest + chunk
        end = text.rfind(b"\n") + 1
        if len(text) - end > _BLOCK:
            yield text
            rest = text[-_OVERLAP:].partition(b" ")[2]
        else:
            yield text[:end]
            rest = text[end:]
    yield rest


def _plain(text: bytes, is_json: bool) -> bytes:
    if is_json:
        text = _END_OF_DOCKERS.sub(b"", text)
        used = set(_ESCAPE.findall(text))
        for escape in filter(used.__contains__, _UNESCAPED):
            text = text.replace(escape, _UNESCAPED[escape])
        text = text.translate(_QUOTES_END_TEXT)
    return _COLOUR.sub(b"", text) if b"\x1b" in text else text
