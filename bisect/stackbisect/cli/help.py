"""`--help` with examples and the common flags, and `--help-all` with every flag.

This module imports no library, so that help stays quick.
"""

import argparse
from collections.abc import Iterator
from typing import Any

from stackbisect.cli.examples import examples_of

_CHECKS = "--run --script --train"
_CLUSTERS = "--ssh --kubernetes --slurm"
_OF_IMAGES = "--matrix --cell --project --repo"
# The flags that most people need, for each command that has too many to read at once.
COMMON_FLAGS = {
    "stackbisect bisect": f"{_CHECKS} --build --metric --bad --axis --repo --ranks --out",
    "stackbisect explain": f"{_CHECKS} --build --probe --repo --source --ranks --out",
    "stackbisect triage": "--list --cell --probe --no-explain --out",
    "stackbisect compare": f"{_CHECKS} --metric --list --python --ranks --out",
    "stackbisect matrix": "--matrix --cell --list --probe --run --device --repo --shard --out",
    "stackbisect qualify": f"--baseline --matrix --probe {_CHECKS} --build --repo --out",
    "stackbisect probe": "--python --probe --script --list --export --ranks --ssh --nodes --out",
    "stackbisect nodes": f"{_CLUSTERS} --probe --script --run --metric --python --out",
    "stackbisect images list": "--matrix --cell",
    "stackbisect images render": f"{_OF_IMAGES} --out",
    "stackbisect images build": _OF_IMAGES,
    "stackbisect images push": f"{_OF_IMAGES} --registry",
    "stackbisect images pull": f"{_OF_IMAGES} --registry",
    "stackbisect images prune": "--dry-run --leftovers --matrix",
    "stackbisect cache fetch": f"{_OF_IMAGES} --runtime --compile --store",
    "stackbisect shell": f"{_OF_IMAGES} --runtime",
}


class Parser(argparse.ArgumentParser):
    """Puts the examples first in its help, and keeps the rarer flags for `--help-all`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.add_argument(
            "--help-all", action=_HelpAll, nargs=0, default=argparse.SUPPRESS, help="list each flag"
        )

    @property
    def positionals(self) -> list[argparse.Action]:
        return [it for it in self._actions if not it.option_strings]

    @property
    def flags(self) -> dict[str, argparse.Action]:
        """The flags by name, without the two that ask for help."""
        named = (it for it in self._actions if it.option_strings)
        return {it.option_strings[-1]: it for it in named if it.dest not in ("help", "help_all")}

    @property
    def groups(self) -> dict[str, list[argparse.Action]]:
        """The arguments under each heading of the full help."""
        own = [*self.positionals, *self.flags.values()]
        groups = {
            group.title or "": [it for it in group._group_actions if it in own]
            for group in self._action_groups
        }
        return {title: actions for title, actions in groups.items() if actions}

    def family(self) -> Iterator["Parser"]:
        """Yields this parser, and those of all the commands under it."""
        yield self
        for action in self.positionals:
            for command in action.choices.values() if isinstance(action.choices, dict) else ():
                yield from command.family()

    def format_usage(self) -> str:
        formatter = self._get_formatter()
        formatter.add_usage(None, self.positionals, ())
        return formatter.format_help().rstrip() + " [FLAGS]" * bool(self.flags) + "\n"

    def format_help(self) -> str:
        if self.prog not in COMMON_FLAGS:
            return self.format_full_help()
        common = [self.flags[name] for name in COMMON_FLAGS[self.prog].split()]
        page = self._page({"arguments": self.positionals, "common flags": common})
        return f"{page}\n`{self.prog} --help-all` lists {len(self.flags) - len(common)} more.\n"

    def format_full_help(self) -> str:
        return self._page(self.groups)

    def _page(self, sections: dict[str, list[argparse.Action]]) -> str:
        formatter = self._get_formatter()
        for title, actions in sections.items():
            formatter.start_section(title)
            formatter.add_arguments(actions)
            formatter.end_section()
        parts = [self.format_usage(), self.description, examples_of(self.prog)]
        return "\n\n".join(it.strip("\n") for it in [*parts, formatter.format_help()] if it) + "\n"


class _HelpAll(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        assert isinstance(parser, Parser)
        print(parser.format_full_help(), end="")
        parser.exit()
