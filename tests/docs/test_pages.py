"""Each page's commands parse, its files load and its links lead somewhere."""

import re
import subprocess
import sys
import tomllib
from itertools import pairwise
from urllib.parse import unquote, urlsplit

import pytest

from stackbisect.cli.main import COMMANDS
from stackbisect.cli.reference import reference
from stackbisect.config.matrix import load_matrix
from stackbisect.config.project import load_project
from stackbisect.config.slurm import SlurmFile, load_slurm_file
from stackbisect.model.errors import UsageError
from stackbisect.probes.table import find_probes
from tests.docs.pages import PAGES, ROOT, blocks, commands_of, spans, tokens
from tests.support.shell_lines import parsed

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
# For the blocks that show only a table or two of a matrix file.
SOME_CELLS = '\n[[include]]\ncuda = "12.4"\ngpu = ["V100", "A100"]\n'


@pytest.fixture(scope="module")
def sessions():
    listed = subprocess.check_output([sys.executable, "-m", "nox", "--list"], cwd=ROOT, text=True)
    return re.findall(r"^[*-] (\w+)", listed, re.MULTILINE)


def check_names(args):
    """Of shipped matrices, their cells, projects and probes. A name with a dot is the reader's."""
    given = {key: it for key, it in vars(args).items() if it and not str(it).isupper()}
    if "." not in given.get("project", "."):
        load_project(args.project)
    if "." not in (matrix := str(given.get("matrix", "default"))):
        cells = given.get("cell", [])
        if "matrix" in given or cells:
            load_matrix(matrix).select([cells] if isinstance(cells, str) else cells)
        find_probes(given.get("probe", []))


@each_page
def test_commands_parse(page, sessions):
    for command in commands_of(page):
        name = next(iter(command.arguments), None)
        if name in (None, "COMMAND"):
            continue
        if command.words[0] == "nox":
            assert name in sessions
            if name not in COMMANDS:
                continue
        try:
            args = parsed(command.arguments)
            if args and page.name != "start.md":  # Its noxfile names the matrix.
                check_names(args)
        except UsageError as error:
            is_a_mention = command.in_a_sentence and "arguments are required" in error.cause
            assert is_a_mention, f"{' '.join(command.words)}: {error}"


@each_page
def test_toml_blocks_load(page, tmp_path):
    file = tmp_path / "files/block.toml"
    for block in blocks(page, "toml"):
        keys = tomllib.loads(block.content).keys()
        for named in re.findall(r'"([\w./-]+\.(?:py|tar\.gz))[":]', block.content):
            (file.parent / named).parent.mkdir(parents=True, exist_ok=True)
            (file.parent / named).touch()
        for named in re.findall(r'directory = "([\w./-]+)"', block.content):
            (file.parent / named).mkdir(parents=True, exist_ok=True)
        file.parent.mkdir(exist_ok=True)
        file.write_text(block.content)
        if "name" in keys:
            load_project(str(file))
        elif keys & {"build", "fixups", "run"}:
            file.write_text(f'name = "part"\n{block.content}')
            load_project(str(file))
        elif keys & SlurmFile.model_fields.keys():
            load_slurm_file(file)
        else:
            file.write_text(block.content + SOME_CELLS * keys.isdisjoint({"axes", "include"}))
            assert load_matrix(str(file)).cells


def anchors(page):
    """As GitHub makes them."""
    pairs = pairwise(tokens(page))
    headings = [inline.content for start, inline in pairs if start.type == "heading_open"]
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def pages_linked_from(page):
    paths = (urlsplit(span.attrs["href"]).path for span in spans(page, "link_open"))
    return {(page.parent / path).resolve() for path in paths} & set(PAGES)


def test_the_readme_links_to_each_page():
    assert pages_linked_from(ROOT / "README.md") >= set(ROOT.glob("docs/*.md"))


def test_the_command_reference_is_up_to_date():
    remedy = "run `python -m stackbisect.cli.reference > docs/commands.md`"
    assert (ROOT / "docs/commands.md").read_text() == reference(), remedy


def test_limits_stand_on_one_page():
    assert [page.name for page in PAGES if "known-limits" in anchors(page)] == ["limits.md"]


def test_the_architecture_names_each_part_and_no_file_that_is_gone():
    package = ROOT / "bisect/stackbisect"
    named = {span.content for span in spans(ROOT / "docs/architecture.md", "code_inline")}
    assert named >= {f"{file.parent.name}/" for file in package.glob("*/__init__.py")}
    files = [name.replace("NAME", "*") for name in named - {"noxfile.py"} if name.endswith(".py")]
    assert not [name for name in files if not any(package.rglob(name))]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for span in spans(page, "link_open", "image"):
        link = urlsplit(span.attrs.get("href") or span.attrs["src"])
        if not link.scheme:
            target = page.parent / unquote(link.path) if link.path else page
            assert target.exists()
            assert not link.fragment or link.fragment in anchors(target), link.geturl()
