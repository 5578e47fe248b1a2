"""The values of the HTML pages of `bisect --axis`, `triage` and `compare`.

Their templates are axis.html.j2, triage.html.j2 and compare.html.j2 in reports/templates.
"""

from stackbisect.journal.directory import RunDirectory
from stackbisect.journal.events.bisection import Links
from stackbisect.report.html import Page
from stackbisect.report.writer import Report
from stackbisect.workflows.bisect.view import SearchPicture
from stackbisect.workflows.environment.result import (
    build_axis_result,
    build_diagnosis_result,
    read_axis,
    read_diagnosis,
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
    page = Page({"run": diagnosis}, len(diagnosis.trials))
    return Report(build_diagnosis_result(diagnosis), page)
