"""A small project of C++ and Python, built by make, whose project file allows shortcuts."""

from tests.support.repositories import Repo

PROJECT = """
name = "toy"
repository = "code"
version = {{ file = "toy/__init__.py", pattern = "VERSION = (.*)" }}
run.prepend.PYTHONPATH = "."

[build]
command = '''echo "$(git rev-parse HEAD) $SPEED" >> "{tally}"; {make}'''
concurrent = {concurrent}
copied = ["toy/**/*.py"]
unused = ["docs/**", "notes/**"]
variables = [
    {{ set = {{ SPEED = "-O2" }} }},
    {{ when = {{ quick = true }}, set = {{ SPEED = "{quick}" }} }},
]
"""
MAKEFILE = """FLAGS = -DFLAG=0 -DVERSION=$(shell cat toy/__init__.p? | tr -dc 0-9)
install:
\tcp -R toy "$(STACKBISECT_OUTPUT)"
\tcc $(SPEED) $(FLAGS) $(wildcard src/*.c vendor/*.c) -o "$(STACKBISECT_OUTPUT)/toy/native"
"""
MAIN = """#include "value.h"
int extra, vendored;
int main(void) { return VALUE + FLAG + VERSION + extra + vendored; }
"""
RUNNER = """import subprocess
from toy import value
native = subprocess.call(__file__.replace("__main__.py", "native"))
assert native + value.VALUE == 0, "the sum is wrong"
"""
FILES = {
    "Makefile": MAKEFILE,
    "src/main.c": MAIN,
    "src/value.h": "#define VALUE 0\n",
    "toy/__init__.py": "VERSION = 0\n",
    "toy/__main__.py": RUNNER,
    "toy/value.py": "VALUE = 0\n",
}


class Toy:
    def __init__(self, directory):
        self.directory = directory
        self.repo = Repo(directory / "code")
        self.project, self._tally = directory / "toy.toml", directory / "tally"
        self.use(quick="-O0")

    def use(self, quick, make="make -s install", concurrent="false"):
        settings = {"quick": quick, "make": make, "concurrent": concurrent}
        self.project.write_text(PROJECT.format(tally=self._tally, **settings))

    def compiled(self):
        """The commit and the flags of each build since the last call."""
        lines = self._tally.read_text().splitlines() if self._tally.exists() else []
        self._tally.write_text("")
        return [tuple(line.split(" ", 1)) for line in lines]
