"""How long work tells the user what it is doing. The command line supplies the display."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol


class Progress(Protocol):
    """Safe to call from any thread. All text is plain, never markup."""

    def say(self, text: str) -> None:
        """Print a line that stays."""

    def activity(self, label: str) -> AbstractContextManager[Callable[[int], None]]:
        """Show `label` while the block runs. The block may report its percentage."""

    def expect(self, seconds_left: float) -> None:
        """Update the estimate for the whole job."""

    def reported(self, run: Path) -> None:
        """A run has ended, and its reports are in this directory."""
