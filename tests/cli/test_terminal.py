import io

from rich.console import Console

from stackbisect.cli.terminal import Terminal


def terminal_on_a_screen():
    terminal = Terminal()
    terminal.console = Console(
        file=io.StringIO(), force_terminal=True, force_interactive=True, markup=False, width=200
    )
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


def test_output_of_the_code_under_test_stays_text(capsys):
    Terminal().say("[bold]a[/bold] \x1b[2J :smile:")
    assert capsys.readouterr().out == "[bold]a[/bold] ?[2J :smile:\n"
