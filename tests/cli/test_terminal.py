import io
import re
import time

import pytest
from rich.console import Console

from stackbisect.cli.terminal import Terminal


class Screen(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def outside_ci(monkeypatch):
    for name in ("CI", "NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)


def terminal_on_a_screen():
    terminal = Terminal()
    terminal.console = Console(file=Screen(), markup=False, width=200)
    return terminal


def test_a_screen_shows_the_step_its_percentage_and_the_time_left(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    terminal = terminal_on_a_screen()
    terminal.expect(600)
    with terminal.activity("building v1") as on_percent:
        on_percent(40)
    shown = terminal.console.file.getvalue()
    assert "building v1: 40% after" in shown
    assert "10 min 0 s left in all" in shown


@pytest.mark.parametrize(("percent", "ending"), [(1, ""), (25, ", about 1 min 30 s left")])
def test_time_spent_configuring_is_not_multiplied_into_an_estimate(percent, ending, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    terminal = terminal_on_a_screen()
    with terminal.activity("building v1") as on_percent:
        later = time.monotonic() + 30
        monkeypatch.setattr(time, "monotonic", lambda: later)
        on_percent(percent)
    shown = re.findall(r"\d+% after[\w ,]*", terminal.console.file.getvalue())
    assert shown[-1] == f"{percent}% after 30 s{ending}"


def test_output_of_the_code_under_test_stays_text(capsys):
    Terminal().say("[bold]a[/bold] \x1b[2J :smile:")
    assert capsys.readouterr().out == "[bold]a[/bold] ?[2J :smile:\n"
