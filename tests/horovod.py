"""Histories of real Horovod: a release archive, and commits made here."""

import shutil

from stackbisect.config.matrix import load_matrix
from stackbisect.config.project import load_project
from stackbisect.sources.source import SourceKind, open_source
from tests.quiet import Quiet
from tests.repositories import Repo

CPU_CELL = next(cell.id for cell in load_matrix("default").cells if not cell.cuda)
SUMMED = "updates are 2.0x too large on 2 ranks: summed, not averaged"
OPTIMIZER = "horovod/torch/optimizer.py"
SUM_FOR_AVERAGE = ("op=Average,", "op=Sum,")


def horovod_repository(path):
    """Its one commit is the files of release 0.28.1."""
    source = open_source(load_project("horovod"), Quiet(), kind=SourceKind.RELEASES)
    source.check_out(source.resolve("v0.28.1"), path)
    shutil.rmtree(path / ".git")
    repo = Repo(path)
    repo.git("add", "--all", "--force")
    repo.git("commit", "--quiet", "-m", "Horovod 0.28.1")
    repo.git("tag", "start")
    return repo


def edited(file, old, new):
    text = file.read_text()
    assert old in text
    return text.replace(old, new)
