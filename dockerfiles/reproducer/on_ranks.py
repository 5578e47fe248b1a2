"""Runs suite.py, which starts the ranks, with these arguments, and prints what it saw.

Exits with 0 for a pass, 1 for a failure, and 125 if the check could not run.
"""

import json
import subprocess
import sys
from pathlib import Path

MARK = "stackbisect-result: "
STATUSES = {"pass": 0, "not-run": 125, "infra": 125}


def show(outcome: dict) -> int:
    for table in outcome["evidence"]:
        rows = [row for row in [table["columns"], *table["rows"]] if any(row)]
        widths = [max(map(len, column)) for column in zip(*rows)]
        print(f"{table['title']}:")
        for row in rows:
            print("  " + "  ".join(map(str.ljust, row, widths)).rstrip())
    if outcome.get("metric") is not None:
        print(f"metric: {outcome['metric']}")
    print(f"{outcome['verdict']}: {outcome['summary']}")
    return STATUSES.get(outcome["verdict"], 1)


def main() -> int:
    argv = [sys.executable, str(Path(__file__).with_name("suite.py")), *sys.argv[1:]]
    printed = subprocess.run(argv, stdout=subprocess.PIPE).stdout.decode(errors="replace")
    documents = [line[len(MARK) :] for line in printed.split("\n") if line.startswith(MARK)]
    verbose = "--verbose" in sys.argv
    if verbose or not documents:
        print("\n".join(line for line in printed.split("\n") if not line.startswith(MARK)))
    if not documents:
        return 125
    document = json.loads(documents[-1])
    if "status" not in document:
        return show(document.get("outcome") or document["checks"][0])
    # A program of the user's: the output and status of the rank that failed, or of the first.
    if document["status"] or not verbose:
        print(document["output"])
    if document["status"]:
        print(f"The rank ended with status {document['status']}.")
    return document["status"] if document["status"] in (0, 125) else 1


if __name__ == "__main__":
    sys.exit(main())
