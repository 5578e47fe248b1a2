"""A run's trials and builds under the labels of their variants."""

from dataclasses import replace

from stackbisect.record.environment import VariantNamed
from stackbisect.record.events import BuildEnded, TrialRan
from stackbisect.record.journal import Journal


def variant_trials(journal: Journal) -> tuple[TrialRan, ...]:
    labels = _labels(journal)
    named = ((trial, labels.get(trial.cell, trial.label)) for trial in journal.read(TrialRan))
    return tuple(replace(trial, commit=label, label=label) for trial, label in named)


def variant_builds(journal: Journal) -> tuple[BuildEnded, ...]:
    """`cell` becomes the label of the variant that asked for the build."""
    labels = _labels(journal)
    return tuple(replace(it, cell=labels.get(it.cell, it.cell)) for it in journal.read(BuildEnded))


def _labels(journal: Journal) -> dict[str, str]:
    return {named.cell: named.label for named in journal.read(VariantNamed)}
