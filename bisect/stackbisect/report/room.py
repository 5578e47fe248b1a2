"""Keeps a page small enough to forward, however much went wrong.

Every check gets its verdict, its summary and a link to its log. Tables, plots, commands and
excerpts of logs go in while there is room. The first failure of each kind, the other failures and
all the rest have a share each, so that what comes first on the page cannot crowd them out.
"""

from collections.abc import Callable
from pathlib import Path

from markupsafe import Markup, escape

from stackbisect.report.log_excerpt import Excerpt, read_excerpt
from stackbisect.report.visible import visible

_PAGE_BYTES = 9_000_000
_BYTES_A_CHECK = 420
_LEAST, _MOST = 400_000, 4_000_000
_SHARES = {"first of a kind": 0.35, "failure": 0.3, "rest": 0.25, "summary": 0.1}
_MOST_SEARCHED, _SHORT_LOG = 50_000_000, 50_000  # Bytes of logs: about half a second's work.
_COUNTING_IS_FASTER = 10
_LONG_SUMMARY, _SHORT_SUMMARY = 2000, 110


class Room:
    def __init__(self, run: Path, checks: int) -> None:
        self._run = run.resolve()
        whole = min(max(_PAGE_BYTES - checks * _BYTES_A_CHECK, _LEAST), _MOST)
        self._left = {name: whole * share for name, share in _SHARES.items()}
        self._kinds: set[str] = set()
        self._anchors: dict[str, str] = {}
        self._searched = 0
        self.ran_out = False

    def within(self, kind: str = "", *, caller: Callable[[], Markup]) -> Markup:
        """The body of a `call` block, or nothing. `kind` is a failure's signature."""
        shares = ["first of a kind"] * (kind not in self._kinds) + ["failure"] if kind else ["rest"]
        self._kinds.add(kind)
        share = next((it for it in shares if self._left[it] > 0), None)
        if share is None:
            self.ran_out = True
            return Markup()
        markup = caller()
        self._left[share] -= _size(markup)
        return markup

    def brief(self, text: str) -> str:
        """A summary, cut short once the room is used up."""
        if (size := _size(text)) <= _SHORT_SUMMARY:
            return text
        most = _LONG_SUMMARY if self._left["summary"] > 0 else _SHORT_SUMMARY
        self._left["summary"] -= min(size, most) - _SHORT_SUMMARY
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
        """None if there is no time for the log, or it is gone, or it lies outside the run: a
        journal may come from anyone."""
        try:
            file = (self._run / log).resolve()
            if not (file.is_relative_to(self._run) and file.is_file()):
                return None
            if self._searched > _MOST_SEARCHED and file.stat().st_size > _SHORT_LOG:
                self.ran_out = True
                return None
            found = read_excerpt(file, failed)
        except (OSError, ValueError, RuntimeError):
            return None
        self._searched += found.searched + found.size // _COUNTING_IS_FASTER
        if found.lines and (failed or not found.is_cut):  # A failure needs the cut at its error.
            self._anchors[log] = f"log-{len(self._anchors) + 1}"
        return found


def _size(text: str) -> int:
    """On the page."""
    escaped = escape(text)
    is_plain = escaped.isascii() and escaped.isprintable()
    return len(escaped) if is_plain else len(visible(escaped).encode())
