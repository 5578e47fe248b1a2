"""Reads a listing's text as people save and paste it, and keeps a copy with a run.

Cleaning blanks a line and never removes one, so that an error can name the line of the file.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from stackbisect.model.errors import UsageError
from stackbisect.system.pipes import open_input
from stackbisect.system.redaction import redact_file, remember_secrets
from stackbisect.system.text import clipped, decode, without_colours

LARGEST_FILE = 16 << 20
_LONGEST_LINE = 200_000  # Over a thousand hashes.
_URL = re.compile(r"\b[a-z]{2,12}://[^\s'\"]+")
_CREDENTIAL = re.compile(r"(?<=://)(?!git@|[^/\s'\"]*\$\{)[^/\s'\"]*@|/t/[\w-]{16,}(?=/)")
_SPACES = re.compile(r"[\u00a0\u2000-\u200a\u202f\u205f\u3000]|&nbsp;")
_INVISIBLE = re.compile(r"[\u200b-\u200f\u2060\ufeff]")
_QUOTE = re.compile(r"^ {0,8}(?:>(?: |$)?)+")
_TAG = re.compile(r"<summary>.*?</summary>|</?(?:details|summary|pre|code|p|br|b)(?: [^>]*|/)?>")
_ENTITIES = {"&lt;": "<", "&gt;": ">", "&quot;": '"', "&amp;": "&"}
_PROMPT = re.compile(
    r"\s*(?:\([^()]{1,200}\) ?){0,2}"
    r"(?:\[?[\w.-]+@[\w.-]+[: ][^$#%]{0,200}[$#%](?: |$)|(?:PS )?[A-Z]:\\[^>]*>|PS [/~][^>]*>"
    r"|(?:[~/]\S* ?|(?:ba|z)?sh-[\d.]+)?[$%\u276f](?: |$)|\u279c |In \[\d+\]:"
    r"|[!%]?(?:python[\d.]* -m |uv )?(?:pip3?|conda|(?:micro)?mamba) (?:freeze|list|env export)\b)"
)
_NOTICE = re.compile(
    r"\s*(?:\[notice\]|WARNING:|DEPRECATION:|Using Python \d|Note: you may need to restart"
    r"|You should consider upgrading|Resolved \d+ packages? in"
    r"|[-~]\w[\w.-]+(?:==| +)\d\S*$)"  # What an interrupted pip has left, such as -orch.
)
_FENCE = re.compile(r"`{3,}|~{3,}")
_LANGUAGE = re.compile(r"[\w+-]*")


@dataclass(frozen=True)
class Text:
    """The lines of a file."""

    name: str
    lines: Sequence[str]

    def __str__(self) -> str:
        return "\n".join(self.lines)

    @property
    def folder(self) -> Path:
        return Path(self.name).parent

    def numbered(self) -> Iterator[tuple[int, str]]:
        """Yields each line that is not blank, stripped, after its number."""
        return ((n, line.strip()) for n, line in enumerate(self.lines, 1) if line.strip())

    def error(self, number: int, cause: str, remedy: str = "Correct that line.") -> UsageError:
        return UsageError(f"{self.name}, line {number}: {cause.rstrip('.')}.", remedy)

    def line_of(self, pattern: str) -> int:
        """Returns the number of the first line that starts with a match, or else 1."""
        return next((n for n, line in self.numbered() if re.match(pattern, line)), 1)

    def blocks(self) -> list["Text"]:
        """Returns what is in each Markdown fence, or else in each <pre> or <details>, or else the
        whole. Each has the other lines blank, and is unindented."""
        for found in (_fenced(self.lines), *(_tagged(self.lines, it) for it in ("pre", "details"))):
            if found:
                return [self._only(it) for it in found]
        return [self._only(dict(enumerate(self.lines)))]

    def whole(self) -> "Text":
        """Returns all lines, without the marks of blocks."""
        return replace(self, lines=[_untagged(_FENCE.sub("", it)) for it in self.lines])

    def _only(self, kept: Mapping[int, str]) -> "Text":
        lines = [_untagged(kept.get(n, "")) for n in range(max(kept, default=-1) + 1)]
        indent = min((len(it) - len(it.lstrip()) for it in lines if it.strip()), default=0)
        return replace(self, lines=[it[indent:] for it in lines])


def quoted(line: str) -> str:
    return repr(clipped(line, 60))


def _untagged(line: str) -> str:
    line = _TAG.sub("", line)
    for entity, character in _ENTITIES.items():
        line = line.replace(entity, character)
    return "" if _PROMPT.match(line) or _NOTICE.match(line) else line


def _fenced(lines: Sequence[str]) -> list[dict[int, str]]:
    """Returns each fenced block's lines by index. A paste often shares a line with its fence."""
    blocks: list[dict[int, str]] = []
    inside = False
    for index, line in enumerate(lines):
        for place, part in enumerate([line] if line.startswith("#") else _FENCE.split(line)):
            if place:
                inside = not inside
                blocks += [{}] * inside
            if inside and not (place and _LANGUAGE.fullmatch(part.strip())):
                blocks[-1][index] = part
    return [it for it in blocks if any(line.strip() for line in it.values())]


def _tagged(lines: Sequence[str], tag: str) -> list[dict[int, str]]:
    blocks: list[dict[int, str]] = []
    inside = False
    for index, line in enumerate(lines):
        if (start := line.find(f"<{tag}")) >= 0 and not line.startswith("#"):
            inside, line = True, line[start:]
            blocks.append({})
        if inside:
            blocks[-1][index], ended, _ = line.partition(f"</{tag}>")
            inside = not ended
    return blocks


class SavedFiles:
    """Reads each file once, and remembers its text so that a run can keep it.

    For a run that is resumed, `kept` is the folder that it keeps them in. A file then counts as it
    was, and only credentials come from the file at hand.
    """

    def __init__(self, kept: Path | None = None) -> None:
        self._kept = _read_kept(kept) if kept else {}
        self._texts: dict[str, str] = {}

    def has_kept(self, name: str) -> bool:
        return name in self._kept

    def read(self, name: str) -> Text:
        if name not in self._texts:
            self._texts[name] = self._as_kept(name) if self.has_kept(name) else _read(name)
            remember_secrets(sorted({it for it in _URL.findall(self._texts[name]) if _is_rich(it)}))
        lines = self._texts[name].split("\n")
        text = Text(name, [_QUOTE.sub("", it).rstrip() for it in lines])
        for number, line in enumerate(lines, 1):
            if len(line) > _LONGEST_LINE and not line.startswith("["):
                raise text.error(number, "it is too long for a listing", "Name another file.")
        return text

    def keep(self, folder: Path) -> None:
        """Writes the files that were read, without their credentials."""
        folder.mkdir(exist_ok=True)
        copies = {name: f"{n}-{Path(name).name[-100:]}" for n, name in enumerate(self._texts, 1)}
        for name, copy in copies.items():
            (folder / copy).write_text(_without_credentials(self._texts[name]), "utf-8")
        (folder / _INDEX).write_text(json.dumps(copies, indent=1) + "\n")

    def differ_from(self, folder: Path) -> list[str]:
        """Returns the files that were read, and that the folder does not hold as they are."""
        kept = _read_kept(folder)
        return [
            it for it, text in self._texts.items() if _without_credentials(text) != kept.get(it)
        ]

    def _as_kept(self, name: str) -> str:
        try:
            at_hand = _read(name) if Path(name).is_file() else ""
        except UsageError:
            at_hand = ""
        return at_hand if _without_credentials(at_hand) == self._kept[name] else self._kept[name]


_INDEX = "files.json"


def _read_kept(folder: Path) -> dict[str, str]:
    try:
        copies = json.loads((folder / _INDEX).read_bytes())
        return {name: _read(str(folder / Path(copy).name)) for name, copy in copies.items()}
    except (OSError, ValueError, TypeError, AttributeError, UsageError):
        return {}


def _is_rich(url: str) -> bool:
    return "@" in url or "?" in url


def _without_credentials(text: str) -> str:
    lines = _CREDENTIAL.sub("", text).split("\n")
    return "\n".join(redact_file(it) if _is_rich(it) and "://" in it else it for it in lines)


def _read(name: str) -> str:
    try:
        with open_input(Path(name)) as file:
            content = file.read(LARGEST_FILE + 1)
    except (OSError, ValueError) as error:
        why = error.strerror if isinstance(error, OSError) else "that is no path"
        raise UsageError(f"{name} cannot be read: {why}.", "Check the path.") from error
    if len(content) > LARGEST_FILE:
        raise UsageError(
            f"{name} is over {LARGEST_FILE >> 20} MiB, which is more than a listing may have.",
            "Keep only its list of packages.",
        )
    if "\0" in (text := decoded(content)):
        raise UsageError(f"{name} is not text.", "Name a file that lists packages.")
    return text


def decoded(content: bytes) -> str:
    """Returns the text with plain spaces and line ends, and without colours."""
    if content[1:8:2] == bytes(4):  # UTF-16 that has lost its BOM.
        content = b"\xff\xfe" + content
    text = re.sub(r"\r+\n?", "\n", without_colours(decode(content)))
    return _SPACES.sub(" ", _INVISIBLE.sub("", text))
