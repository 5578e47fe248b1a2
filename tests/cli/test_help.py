import re
import subprocess
import sys
from importlib import metadata

import pytest

from stackbisect.cli.examples import EXAMPLES
from stackbisect.cli.help import COMMON_FLAGS
from stackbisect.cli.main import main, top_parser
from tests.support.shell_lines import commands_in, parsed

PARSERS = {parser.prog: parser for parser in top_parser(with_arguments=True).family()}


@pytest.fixture
def printed(capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(*arguments):
        with pytest.raises(SystemExit, match="0"):
            main(arguments)
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("command", PARSERS)
def test_each_help_opens_with_examples_that_parse(command, printed):
    words = command.split()
    before, _, rest = printed(*words[1:], "--help").partition("\nexamples:\n")
    assert "\n  -" not in before
    examples = [*commands_in(rest.partition("\n\n")[0])]
    assert examples, f"add examples of `{command}` to cli/examples.py"
    for example in examples:
        assert example[: len(words)] == words
        parsed(example[1:])


def test_no_example_is_of_a_command_that_is_gone():
    assert EXAMPLES.keys() | COMMON_FLAGS.keys() <= PARSERS.keys()


@pytest.mark.parametrize("command", PARSERS)
def test_help_has_ten_flags_at_most_and_the_full_help_has_all(command, printed):
    def flags_in(help_flag):
        return re.findall(r"^  (--[\w-]+)", printed(*command.split()[1:], help_flag), re.MULTILINE)

    assert len(flags_in("--help")) <= 10, f"choose the flags of `{command}` in cli/help.py"
    assert sorted(flags_in("--help-all")) == sorted(PARSERS[command].flags)


@pytest.mark.parametrize("command", PARSERS)
def test_each_argument_is_explained(command):
    actions = [it for it in PARSERS[command]._actions if not isinstance(it.choices, dict)]
    assert [it.dest for it in actions if not it.help] == []


def test_the_version_is_the_packages(printed):
    assert printed("--version") == f"stackbisect {metadata.version('stackbisect')}\n"


def test_the_first_help_imports_no_library():
    argv = [sys.executable, "-X", "importtime", "-m", "stackbisect", "--help"]
    log = subprocess.run(argv, capture_output=True, text=True, check=True).stderr
    after_start_up = log.partition("| site\n")[2].splitlines()
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in after_start_up}
    assert imported & {"stackbisect", *metadata.packages_distributions()} == {"stackbisect"}
