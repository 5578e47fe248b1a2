"""The README and the pages under docs/, as CommonMark reads them."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

from tests.support.shell_lines import commands_in

ROOT = Path(__file__).parents[2]
README, TUTORIAL = ROOT / "README.md", ROOT / "docs/start.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
_SHELLS = ("sh", "bash", "console")


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]
    in_a_sentence: bool

    @property
    def arguments(self):
        """Those of `stackbisect`, or of the nox session, with its name first."""
        program, *rest = self.words
        if program == "stackbisect":
            return rest
        session = rest[rest.index("-s") + 1 :][:1] if "-s" in rest else []
        return session + (rest[rest.index("--") + 1 :] if "--" in rest else [])


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def spans(page, *kinds):
    return [it for token in tokens(page) for it in token.children or () if it.type in kinds]


def blocks(page, *languages):
    return [it for it in tokens(page) if it.type == "fence" and it.info in languages]


def commands_of(page):
    texts = [(block.content, False) for block in blocks(page, *_SHELLS)]
    texts += [(span.content, True) for span in spans(page, "code_inline")]
    return [Command(tuple(words), inline) for text, inline in texts for words in commands_in(text)]
