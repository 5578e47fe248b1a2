"""Each command of the README and the tutorial is run by some test, in one tier or the other."""

import ast
import re

from tests.docs.pages import README, ROOT, TUTORIAL, blocks, spans

_IN_A_SENTENCE = re.compile(r"(stackbisect|nox|pipx?|uvx?) .+")
# These tell what stackbisect or its peer runs, and are not for the reader to type.
MENTIONS = {"pip install", "pip install .", "pip install --no-deps"}


def to_type(page):
    """The page's commands, but for the tutorial's `sh` blocks, which test_walkthrough.py runs."""
    fences = blocks(page, "bash", "console", *["sh"] * (page != TUTORIAL))
    lines = (it for block in fences for it in block.content.replace("\\\n", "").splitlines())
    inline = (span.content for span in spans(page, "code_inline"))
    commands = {re.sub(r"(^|\s+)#.*", "", line) for line in lines} - {""}
    return commands | set(filter(_IN_A_SENTENCE.fullmatch, inline))


def typed_in(source):
    """The first argument of each call of `typed` in a test, or in a fixture that one takes."""
    functions = [it for it in ast.walk(ast.parse(source)) if isinstance(it, ast.FunctionDef)]
    tests = [it for it in functions if it.name.startswith("test_")]
    taken = {argument.arg for test in tests for argument in test.args.args}
    nodes = (node for it in functions if it in tests or it.name in taken for node in ast.walk(it))
    calls = (it for it in nodes if isinstance(it, ast.Call) and ast.unparse(it.func) == "typed")
    return {ast.literal_eval(call.args[0]) for call in calls}


def test_the_pages_and_the_tests_have_the_same_commands():
    sources = (file.read_text() for file in ROOT.glob("tests/**/test_*.py"))
    run = {it for source in sources if "support.manual" in source for it in typed_in(source)}
    shown = to_type(README) | to_type(TUTORIAL)

    assert not shown - run - MENTIONS, "run these with `typed` of tests/support/manual.py"
    assert not (run | MENTIONS) - shown, "these are no longer in the pages"


def test_a_new_command_is_seen_wherever_it_stands_and_only_a_test_runs_it(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("Run `uv sync`, not `uv`.\n\n```sh\n# first\nmake \\\nall  # why\n```\n")
    assert to_type(page) == {"uv sync", "make all"}
    source = "def idle(): typed('a')\ndef used(): typed('b')\ndef test_it(used): typed('c'); f('d')"
    assert typed_in(source) == {"b", "c"}
