"""Renders a run's HTML page from reports/templates/WORKFLOW.html.j2.

Every value is escaped, and the page stays small enough to send by mail.
"""

import base64
import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from jinja2.bccache import Bucket, BytecodeCache
from markupsafe import Markup, escape

from stackbisect.journal.directory import RunDirectory
from stackbisect.journal.events.trials import BuildEnded, RunStarted, TrialRan
from stackbisect.model.wording import count, duration, percent
from stackbisect.report.log_excerpt import Excerpt, read_excerpt
from stackbisect.report.plot import bandwidth_plot, plot_of, plottable
from stackbisect.report.result import RESULT
from stackbisect.report.time_spent import read_timing
from stackbisect.search.quantities import show
from stackbisect.system.resources import shipped
from stackbisect.system.text import visible

_TEMPLATES = "reports/templates"
_PAGE_BYTES = 9_000_000
_BYTES_PER_CHECK = 420
_LEAST_BYTES, _MOST_BYTES = 400_000, 4_000_000
_SHARES = {"first of a kind": 0.35, "failure": 0.3, "rest": 0.25, "summary": 0.1}
_MOST_SEARCHED, _SHORT_LOG = 50_000_000, 50_000  # Bytes of logs: about half a second's work.
_COUNTING_IS_FASTER = 10  # Counting a log's lines, against searching it for errors.
_LONG_SUMMARY, _SHORT_SUMMARY = 2000, 110
_LINKED_FILES = (RESULT, "lock.json", "journal.jsonl")


@dataclass(frozen=True)
class Page:
    """The values that a workflow gives its template.

    `checks` is how many checks the page lists. The more there are, the less room each one gets.
    """

    values: Mapping[str, object]
    checks: int


class PageBudget:
    """Limits how much evidence and how many logs a page holds.

    The room is divided into shares, so that a flood of one failure leaves room for the first
    failure of each other kind.
    """

    def __init__(self, run: Path, checks: int) -> None:
        self._run = run.resolve()
        whole = min(max(_PAGE_BYTES - checks * _BYTES_PER_CHECK, _LEAST_BYTES), _MOST_BYTES)
        self._left = {name: whole * share for name, share in _SHARES.items()}
        self._kinds: set[str] = set()
        self._anchors: dict[str, str] = {}
        self._searched = 0
        self.ran_out = False

    def within(self, kind: str = "", *, caller: Callable[[], Markup]) -> Markup:
        """Returns the body of a template's `call` block if there is room for it, or else nothing.

        `kind` is a failure's signature, and is empty for anything but a failure.
        """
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
        """Returns a check's summary, cut to a length that depends on the room that is left."""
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
        """Returns the anchor of a log that the page already shows. Checks may share one log."""
        return self._anchors.get(log)

    def excerpt(self, log: str, failed: bool) -> Excerpt | None:
        """Returns the part of a log to show, or None if it is gone or too much has been read.

        A log outside the run directory is never read, since a journal may come from anyone.
        """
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
        # A pass's excerpt is not shared if it is cut: a failure needs one around its error.
        if found.lines and (failed or not found.is_cut):
            self._anchors[log] = f"log-{len(self._anchors) + 1}"
        return found


def _size(text: str) -> int:
    """Returns the number of bytes that the text takes on the page."""
    escaped = escape(text)
    is_plain = escaped.isascii() and escaped.isprintable()
    return len(escaped) if is_plain else len(visible(escaped).encode())


@dataclass(frozen=True)
class Repeats:
    """Trials of one revision and check that ended alike, which share a line on the page."""

    trials: tuple[TrialRan, ...]

    @property
    def summary(self) -> str:
        metrics = (plottable(trial.observation.metric) for trial in self.trials)
        values = sorted({value for value in metrics if value is not None})
        if values[1:]:
            unit = self.trials[0].observation.unit
            return f"the metric is {show(values[0], unit)} to {show(values[-1], unit)}"
        return self.trials[0].observation.summary


def repeats_of(trials: Iterable[TrialRan]) -> list[Repeats]:
    """Groups the trials that ended alike, in the order in which they were first run.

    The groups of a flaky revision stay next to each other.
    """
    tried: dict[object, dict[object, list[TrialRan]]] = defaultdict(lambda: defaultdict(list))
    for it in trials:
        what = (it.cell, it.commit, it.label, it.probe, it.device)
        tried[what][it.observation.verdict, it.observation.signature, it.shortcut].append(it)
    return [Repeats(tuple(alike)) for ways in tried.values() for alike in ways.values()]


class _TemplateCache(BytecodeCache):
    """Keeps compiled templates in memory. A run writes its page many times, and compiling is most
    of that work.
    """

    def __init__(self) -> None:
        self._code: dict[str, bytes] = {}

    def load_bytecode(self, bucket: Bucket) -> None:
        bucket.bytecode_from_string(self._code.get(bucket.key, b""))

    def dump_bytecode(self, bucket: Bucket) -> None:
        self._code[bucket.key] = bucket.bytecode_to_string()


_TEMPLATE_CACHE = _TemplateCache()


def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(shipped(_TEMPLATES)),
        bytecode_cache=_TEMPLATE_CACHE,
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"duration": duration, "counted": count}
    environment.filters |= {"href": _href, "percent": percent, "quantity": show}
    return environment


def compile_page(workflow: str) -> None:
    """Compiles the templates of the workflow's page ahead of need, as while waiting for git."""
    environment = _environment()
    for name in environment.list_templates(filter_func=lambda it: it.endswith(".j2")):
        if name == f"{workflow}.html.j2" or name.startswith("shared/"):
            environment.get_template(name)


def render_page(run: RunDirectory, workflow: str, page: Page) -> str:
    """Returns the HTML of the workflow's template, filled with the page's values."""
    environment, templates = _environment(), shipped(_TEMPLATES)
    script = (templates / "shared/filter.js").read_text(encoding="utf-8")
    environment.globals |= {
        "started": run.journal.read(RunStarted)[0],
        "budget": PageBudget(run.path, page.checks),
        "files": [name for name in _LINKED_FILES if (run.path / name).exists()],
        "timing": read_timing(run.journal),
        "all_builds": run.journal.read(BuildEnded),
        "repeats_of": repeats_of,
        "plot_of": plot_of,
        "bandwidth_plot": bandwidth_plot,
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }
    html = environment.get_template(f"{workflow}.html.j2").render(page.values)
    return visible(html)  # Done to the whole page, so that no template can forget it.


def _href(path: str) -> str:
    """Returns a link into the run directory. Quoting rules out another scheme or host."""
    return quote(path.lstrip("/"), errors="replace")
