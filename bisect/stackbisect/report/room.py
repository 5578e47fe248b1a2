"""Keeps a page small enough to forward, however much went wrong.

Every check gets its verdict, its summary and a link to its log. Tables, plots, commands and
excerpts of logs go in while there is room, and some is kept for the first failure of each kind.
"""

from pathlib import Path

from markupsafe import Markup, escape

from stackbisect.report.log_excerpt import Excerpt, read_excerpt

_PAGE_BYTES = 9_000_000
_BYTES_A_CHECK = 420
_LEAST, _MOST = 400_000, 3_000_000
_KEPT_FOR_NEW_KINDS = 0.4
_LOG_BYTES_FOR_ONE = 64  # Searching a log takes time, so it takes room too.
_LONG_SUMMARY, _SHORT_SUMMARY = 2000, 110


class Room:
    def __init__(self, run: Path, checks: int) -> None:
        self._run = run.resolve()
        self._left = min(max(_PAGE_BYTES - checks * _BYTES_A_CHECK, _LEAST), _MOST)
        self._kept = self._left * _KEPT_FOR_NEW_KINDS
        self._kinds: set[str] = set()
        self._anchors: dict[str, str] = {}
        self.ran_out = False

    def has_space(self, kind: str = "") -> bool:
        """`kind` is a failure's signature."""
        is_new = bool(kind) and kind not in self._kinds
        self._kinds.add(kind)
        fits = self._left > (0 if is_new else self._kept)
        self.ran_out |= not fits
        return fits

    def spend(self, markup: Markup) -> Markup:
        self._left -= len(markup.encode(errors="replace"))
        return markup

    def brief(self, text: str) -> str:
        """A summary, cut short once the room is used up."""
        if (size := _size(text)) <= _SHORT_SUMMARY:
            return text
        most = _LONG_SUMMARY if self._left > self._kept else _SHORT_SUMMARY
        self._left -= min(size, most) - _SHORT_SUMMARY
        if size <= most:
            return text
        text = text[:most]
        while (size := _size(text)) > most:
            text = text[: len(text) * most // size]
        return f"{text}…"

    def shown_at(self, log: str) -> str | None:
        """The anchor of a log that the page already holds. Checks of one launch share theirs."""
        return self._anchors.get(log)

    def excerpt(self, log: str, failed: bool) -> Excerpt | None:
        """None if the log is gone, or lies outside the run: a journal may come from anyone."""
        try:
            file = (self._run / log).resolve()
            if not (file.is_relative_to(self._run) and file.is_file()):
                return None
            found = read_excerpt(file, failed)
        except (OSError, ValueError, RuntimeError):
            return None
        self._left -= min(found.size // _LOG_BYTES_FOR_ONE, _LEAST // 4)
        self._anchors[log] = f"log-{len(self._anchors) + 1}"
        return found


def _size(text: str) -> int:
    """On the page, where a character that cannot be seen is spelt out."""
    shown = text if text.isprintable() else ascii(text)
    return len(escape(shown).encode())
