"""Writes the manual's command reference from the parsers: `python -m stackbisect.cli.reference`."""

import argparse
import re
import sys
from collections.abc import Iterator

from stackbisect.cli.examples import examples_of
from stackbisect.cli.help import Parser
from stackbisect.cli.main import top_parser

_OPENING = """\
# Commands

This page lists every command and flag. It is generated from the program's own parsers, by
`python -m stackbisect.cli.reference > docs/commands.md`. In a checkout, `nox -s COMMAND -- ...`
does the same as `stackbisect COMMAND ...`.
"""
Rows = tuple[str, ...]


def reference() -> str:
    """Returns the page. A group of flags that several commands share is listed once."""
    first_in: dict[tuple[str, Rows], str] = {}
    commands = list(top_parser(with_arguments=True).family())[1:]
    return "\n".join([_OPENING, *(line for it in commands for line in _section(it, first_in))])


def _section(parser: Parser, first_in: dict[tuple[str, Rows], str]) -> Iterator[str]:
    name = parser.prog.removeprefix("stackbisect ")
    usage = " ".join(parser.format_usage().split())
    examples = [line.strip() for line in examples_of(parser.prog).splitlines()[2:]]
    yield f"{'#' * (2 + name.count(' '))} {name}\n"
    if about := parser.description:
        yield f"{_plain(about[0].upper() + about[1:]).rstrip('.')}.\n"
    yield f"```text\n{usage}\n```\n"
    yield "\n".join(["```sh", *examples, "```\n"])
    shared: dict[str, list[str]] = {}
    for title, actions in parser.groups.items():
        rows = tuple(_row(it) for it in actions if not isinstance(it.choices, dict))
        if (owner := first_in.setdefault((title, rows), name)) != name and len(rows) > 2:
            shared.setdefault(owner, []).append(f"*{title}*")
        elif rows:
            yield "\n".join([f"| {_plain(title)} | |", "|---|---|", *rows, ""])
    for owner, titles in shared.items():
        link = f"[{owner}](#{owner.replace(' ', '-')})"
        yield f"It also takes these groups of flags of {link}: {'; '.join(titles)}.\n"


def _row(action: argparse.Action) -> str:
    written = argparse.HelpFormatter("")._format_action_invocation(action).replace("|", r"\|")
    return f"| `{written}` | {_plain((action.help or '') % vars(action))} |"


def _plain(text: str) -> str:
    """Escapes what Markdown would take for markup, but for backticks."""
    return re.sub(r"([|*<\[])", r"\\\1", text)


if __name__ == "__main__":
    sys.stdout.write(reference())
