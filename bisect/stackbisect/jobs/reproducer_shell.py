"""Words for a reproducer's scripts, in which only the script's own variables are expanded."""

import shlex

from stackbisect.redaction import redact

_MARK = "\0"  # No argument or variable can hold one.


def variable(name: str) -> str:
    """Stands for the script's `$name` inside any text, until `word` quotes that text."""
    return f"{_MARK}{name}{_MARK}"


def word(text: str) -> str:
    pieces = [
        f'"${{{piece}}}"' if number % 2 else piece and shlex.quote(redact(piece))
        for number, piece in enumerate(text.split(_MARK))
    ]
    return "".join(pieces) or "''"


WORK = variable("work")
PROBE = f"{variable('here')}/probe"
PYTHON = variable("python")
