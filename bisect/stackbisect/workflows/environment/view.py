"""The values of the HTML pages of `bisect --axis`, `triage` and `compare`.

Their templates are axis.html.j2, triage.html.j2 and compare.html.j2 in reports/templates.
"""

from pathlib import Path

from stackbisect.journal.directory import RunDirectory
from stackbisect.journal.events.bisection import Links, read_links
from stackbisect.journal.events.environment import SearchEnded
from stackbisect.report.html import Page
from stackbisect.report.writer import Report
from stackbisect.sources.repository import CommitInfo
from stackbisect.workflows.bisect.result import read_bisection
from stackbisect.workflows.bisect.view import SearchPicture
from stackbisect.workflows.environment.result import (
    build_axis_result,
    build_diagnosis_result,
    read_axis,
    read_diagnosis,
    search_within,
)


def build_axis_report(run: RunDirectory) -> Report:
    """Returns the result of a search among a package's releases, and the values of its page."""
    search = read_axis(run)
    picture = SearchPicture(search, [*search.axis.versions] if search.axis else [], is_line=True)
    values = {"run": search, "picture": picture, "links": Links()}
    values["drags"] = not search.of_images and any(map(search.dragged, search.made))
    return Report(build_axis_result(search), Page(values, len(search.trials)))


def build_diagnosis_report(run: RunDirectory) -> Report:
    """Returns the result of a triage or a comparison, and the values of its page."""
    diagnosis = read_diagnosis(run)
    blamed = {it.directory: _commits_blamed(run.path, it) for it in diagnosis.searches}
    page = Page({"run": diagnosis, "blamed": blamed}, len(diagnosis.trials))
    return Report(build_diagnosis_result(diagnosis), page)


def _commits_blamed(run: Path, ended: SearchEnded) -> list[tuple[CommitInfo, Links]]:
    """Returns each commit that one of the run's searches blamed, with the links to its forge."""
    commits = [it.commit for it in ended.culprits if it.commit]
    if not (commits and (search := search_within(run, ended.directory))):
        return []
    known, links = read_bisection(search).commits, read_links(search.journal)
    return [(known[it], links) for it in commits if it in known]
