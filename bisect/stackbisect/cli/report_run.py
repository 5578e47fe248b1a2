"""Prints the result of a run that was rendered again or merged, and gives its exit code."""

import json

from stackbisect.cli.exit_codes import EXIT_CODES
from stackbisect.cli.matrix_output import print_grid
from stackbisect.cli.terminal import Terminal, printable
from stackbisect.errors import ExitCode
from stackbisect.record.directory import RunDirectory
from stackbisect.report.digests import digest_of
from stackbisect.report.file_names import RESULT
from stackbisect.report.matrix_result import read_result

_CODES: dict[str, ExitCode] = {
    **{outcome.value: code for outcome, code in EXIT_CODES.items()},
    **dict.fromkeys(("found", "listed", "go"), ExitCode.OK),
    "no-go": ExitCode.CHECK_FAILED,
}


def conclude_run(run: RunDirectory, terminal: Terminal) -> ExitCode:
    result = json.loads((run.path / RESULT).read_bytes())
    if result["job"] == "matrix":
        print_grid(read_result(run.journal), terminal)
        lines = [*filter(None, [result["stopped"]])]
        lines += [f"warning: {warning}" for warning in result["warnings"]]
    else:
        digest = digest_of(result)
        terminal.console.print(printable(digest.headline), style="bold")
        lines = [f"{name.lower()}: {value}" for name, value in digest.facts]
    terminal.say("\n".join([*lines, f"report: {run.path / 'index.html'}"]))
    if result["outcome"] == "nothing-ran" and result.get("shard") and not result["cells"]:
        return ExitCode.OK  # As when it ran: there were more shards than cells.
    return _CODES.get(result["outcome"], ExitCode.NO_SINGLE_ANSWER)
