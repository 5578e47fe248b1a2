"""Finds where a training first parts from its reference, and names the pattern.

Initial weights, gradients and updates decide. The loss and the circumstances only explain, since a
framework may scale the one or repack its inputs and train just the same.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from typing import Iterator, Sequence

from .circumstances import other_data, other_draws, other_settings
from .deviation import (
    Compared,
    Deviation,
    Tolerance,
    between,
    compare,
    fitted,
    initial_weights,
    is_finite,
    is_still,
    norm,
)
from .recording import GRADIENT, KINDS, MASTER, UPDATE, Recording, Step
from .reference import Reference

_INITIAL_TOLERANCE = 1e-4
_FAR = 1.25  # Sizes that differ by this factor are worth a mention.


@dataclass(frozen=True)
class Divergence:
    """The first difference. `pattern` is the same in every run that has the fault.

    `compared` are the comparisons of its step, which is 0 for the initial weights.
    """

    step: int
    pattern: str
    summary: str
    compared: Sequence[Compared] = ()


def first_divergence(reference: Reference, seen: Recording) -> Divergence | None:
    """Returns the first divergence of a recording that is aligned with the reference, if any."""
    good, label = reference.recording, reference.label
    if seen["steps"] and seen["ranks"] != good["ranks"]:
        summary = f"{seen['ranks']} processes train, where {label} has {good['ranks']}"
        return Divergence(0, "another number of ranks", summary)
    found = _initial(reference, seen) if seen["steps"] else None
    if found:
        return found
    comparisons = compare(good, seen, reference.eps)
    for number, group in itertools.groupby(comparisons, lambda it: it.step):
        compared = [reference.with_noise(it) for it in group]
        for pattern, summary in _Step(reference, seen, compared).findings():
            return Divergence(number, pattern, f"from step {number}, {summary}", compared)
    if len(seen["steps"]) < len(good["steps"]):
        steps = len(seen["steps"])
        did = f"ends after step {steps}" if steps else "ends without an optimizer step"
        return Divergence(steps + 1, "fewer steps", f"it {did}, where {label} goes on")
    if reference.ends and len(seen["steps"]) > len(good["steps"]):
        steps = len(good["steps"])
        return Divergence(steps + 1, "more steps", f"it goes on after step {steps}, unlike {label}")
    return None


def _initial(reference: Reference, seen: Recording) -> Divergence | None:
    good, deviations = reference.recording, initial_weights(reference.recording, seen)
    off = [it for it in deviations if not it.error() <= _INITIAL_TOLERANCE]
    if not off:
        return None
    tolerance = Tolerance(_INITIAL_TOLERANCE, _INITIAL_TOLERANCE)
    compared = [Compared(0, "initial weights", deviations, tolerance)]
    where = _where(good, off, deviations)
    old, new = (it["tensors"][off[0].index]["initial"] for it in (good, seen))
    if len(old) == 1 < len(new):
        summary = f"the ranks start from different weights, unlike at {reference.label}, {where}"
        return Divergence(0, "ranks start apart", summary, compared)
    summary = f"the initial weights differ from those of {reference.label}, {where}"
    return Divergence(0, "different initial weights", summary, compared)


def _where(good: Recording, off: Sequence[Deviation], among: Sequence[Deviation]) -> str:
    """Returns words such as "in 3 of 20 tensors, first fc.weight"."""
    some, every = ({it.index for it in each} for each in (off, among))
    name = good["tensors"][min(some)]["name"]
    return (
        f"in {len(some)} of {len(every)} tensors, first {name}" if len(some) > 1 else f"in {name}"
    )


def beyond(compared: Compared) -> list[Deviation]:
    """Returns the deviations that neither rounding nor noise explains."""
    tolerance = compared.tolerance
    off = [
        it for it in compared.deviations if it.hides_a_decay or not it.error() <= tolerance.shape
    ]
    if off or not _common_factor(compared):
        return off
    return [it for it in compared.deviations if it.error() > tolerance.size]


def _common_factor(compared: Compared, some: Sequence[Deviation] = ()) -> float | None:
    """Returns the factor by which all the deviations, or `some`, are scaled, if they are."""
    deviations, tolerance = some or compared.deviations, compared.tolerance
    factor = fitted(deviations)
    if not factor or abs(factor - 1) <= tolerance.size:
        return None
    errors = [(it.error(factor), it.error()) for it in deviations if it.is_telling]
    fits = all(it.error(factor) <= tolerance.shape for it in deviations)
    # A factor near 1 also fits mere rounding, unless it explains nearly all of the error.
    left, before = (sum(each) for each in zip(*errors))
    stands_out = before > tolerance.size * len(errors) / 2 and left < before / 4
    return factor if fits and stands_out else None


class _Step:
    """Names what is wrong in one step, the deepest cause first."""

    def __init__(self, reference: Reference, seen: Recording, compared: Sequence[Compared]) -> None:
        self._good, self._label = reference.recording, reference.label
        self._ours: Step = self._good["steps"][compared[0].step - 1]
        self._theirs: Step = seen["steps"][compared[0].step - 1]
        self._compared = {it.kind: it for it in compared}

    def findings(self) -> Iterator[tuple[str, str]]:
        """Yields patterns, each with its summary. Only the first is sure to make sense."""
        yield from self._not_finite()
        yield from self._drift()
        for phase in sorted(set(self._ours["phases"].values())):
            gradients, master, updates = (
                self._in_phase(self._compared[kind], phase) for kind in (GRADIENT, MASTER, UPDATE)
            )
            updates = master if beyond(master) else updates
            if beyond(gradients) or beyond(updates):
                yield from self._skipped()
                yield from self._not_updated(gradients, updates)
                if beyond(gradients):
                    yield from self._of_gradients(gradients, updates)
                yield from self._of_updates(updates)
        yield from self._before_clipping()

    def _in_phase(self, compared: Compared, phase: int) -> Compared:
        """Keeps the tensors of one optimizer. The next one's gradients follow from its update."""
        phases, last = self._ours["phases"], max(self._ours["phases"].values())
        own = [it for it in compared.deviations if phases.get(str(it.index), last) == phase]
        return replace(compared, deviations=own)

    def _name(self, index: int | str) -> str:
        return str(self._good["tensors"][int(index)]["name"])

    def _where(self, compared: Compared, off: Sequence[Deviation] = ()) -> str:
        return _where(self._good, off or beyond(compared), compared.deviations)

    def _not_finite(self) -> Iterator[tuple[str, str]]:
        for kind in KINDS:
            for index, copies in self._theirs[kind].items():
                if not is_finite(copies):
                    what = GRADIENT if kind == GRADIENT else UPDATE
                    yield "not finite", f"the {what} of {self._name(index)} is not finite"

    def _skipped(self) -> Iterator[tuple[str, str]]:
        old, new = self._ours["skipped"], self._theirs["skipped"]
        if old != new:
            counts = f"{new}, where {self._label} skips {old}"
            yield "steps skipped", f"another number of steps is skipped for overflow: {counts}"

    def _drift(self) -> Iterator[tuple[str, str]]:
        """Replicas that agree on the good side do so to the last digit, so no tolerance applies."""
        for index, new in self._theirs[UPDATE].items():
            apart = (between(int(index), new[0], it, "weights").error() for it in new[1:])
            if len(self._ours[UPDATE].get(index, ())) == 1 and any(apart):
                unreduced = len(self._theirs[GRADIENT].get(index, ())) > 1
                why = ", as their gradients differ" * unreduced
                where = f"first in {self._name(index)}; at {self._label} they agree"
                yield "ranks drift apart", f"the ranks drift apart{why}, {where}"

    def _not_updated(self, gradients: Compared, updates: Compared) -> Iterator[tuple[str, str]]:
        lost = [it for it in beyond(gradients) if not any(it.seen)]
        moves = self._theirs[updates.kind]
        still = [it for it in beyond(updates) if all(map(is_still, moves.get(str(it.index), ())))]
        # What lies before a lost gradient gets a little less of its own.
        if lost and all(it.error() < 0.1 for it in beyond(gradients) if any(it.seen)):
            summary = f"parameters get no gradient, unlike at {self._label}"
            yield "not updated", f"{summary}, {self._where(gradients, lost)}"
        if still and len(still) == len(beyond(updates)) and not beyond(gradients):
            summary = f"parameters are not updated, unlike at {self._label}"
            yield "not updated", f"{summary}, {self._where(updates, still)}{self._settings()}"

    def _of_gradients(self, gradients: Compared, updates: Compared) -> Iterator[tuple[str, str]]:
        off = beyond(gradients)
        factor, unclipped = _common_factor(gradients), self._unclipped()
        when = " before clipping" * (unclipped != 1)
        if factor and when and abs(factor * unclipped - 1) > gradients.tolerance.size:
            summary = f"every gradient is {self._times(factor * unclipped)}{when}"
            yield f"gradients scaled by {_steady(factor * unclipped)}", summary
        if factor and when:
            old, new = (gradient_norm(it) for it in (self._ours, self._theirs))
            was, now = (
                "not clipped" if _clipping(it) == 1 else f"clipped to a norm of {size:.3g}"
                for it, size in ((self._ours, old), (self._theirs, new))
            )
            yield "other clipping", f"gradients are {now}, where at {self._label} they are {was}"
        if factor:
            follow = self._updates_follow(factor)
            what = "gradient and update" if follow else "gradient"
            hidden = "" if follow else "; the optimizer hides that from the updates"
            summary = f"every {what} is {self._times(factor)}"
            yield (
                f"gradients scaled by {_steady(factor)}",
                summary + hidden * (not self._updates_move()),
            )
        yield from other_data(self._ours, self._theirs, self._label, gradients.tolerance.size)
        undone = [replace(it, seen=[unclipped * x for x in it.seen]) for it in gradients.deviations]
        raw = replace(gradients, deviations=undone)
        factor = _common_factor(raw, beyond(raw)) if beyond(raw) else None
        if factor:
            summary = f"gradients are {self._times(factor)}{when}, {self._where(raw)}"
            yield f"some gradients scaled by {_steady(factor)}", summary
        ratio = unclipped * gradient_norm(self._theirs) / (gradient_norm(self._ours) or math.inf)
        if ratio and not 1 / _FAR < ratio < _FAR:
            way = "larger" if ratio > 1 else "smaller"
            summary = f"the gradients' norm{when} is {self._times(ratio)}"
            yield (
                f"gradients {way}",
                f"{summary}; their direction differs too, {self._where(gradients)}",
            )
        for pattern, summary in other_draws(self._ours, self._theirs, self._label):
            yield pattern, f"{summary}; gradients differ {_by(off)}"
        summary = f"gradients differ from those of {self._label} {_by(off)}"
        yield "gradients differ", f"{summary}, {self._where(gradients)}{self._about_the_loss()}"

    def _unclipped(self) -> float:
        """Returns the factor that takes a ratio of gradients to what it was before clipping."""
        old, new = (gradient_norm(it) for it in (self._ours, self._theirs))
        is_unseen = bool(self._ours["clipped"]) != bool(self._theirs["clipped"])
        if is_unseen and math.isclose(old, new, rel_tol=0.01):  # One side has a way of its own.
            return 1.0
        return _clipping(self._ours) / _clipping(self._theirs)

    def _settings(self) -> str:
        words = other_settings(self._ours, self._theirs)
        return words and f"; {words}"

    def _of_updates(self, updates: Compared) -> Iterator[tuple[str, str]]:
        agree = "; the gradients agree" * bool(self._compared[GRADIENT].deviations)
        agree += self._settings()
        factor = _common_factor(updates)
        if factor:
            yield (
                f"updates scaled by {_steady(factor)}",
                f"every update is {self._times(factor)}{agree}",
            )
        decays = [it for it in updates.deviations if it.decay]
        shares = sorted(it.decay for it in decays)
        sampled = [it for it in beyond(updates) if it.weights]
        if sampled and 2 * sum(bool(it.decay) for it in sampled) > len(sampled):
            share = shares[len(shares) // 2]
            way = "more" if share > 0 else "less"
            summary = (
                f"weights decay {way} than at {self._label}, by {abs(share):.2g} of their size"
            )
            yield f"{way} weight decay", f"{summary}, {self._where(updates, decays)}{agree}"
        factor = _common_factor(updates, beyond(updates))
        if factor:
            summary = f"updates are {self._times(factor)}, {self._where(updates)}{agree}"
            yield f"some updates scaled by {_steady(factor)}", summary
        summary = f"updates differ from those of {self._label} {_by(beyond(updates))}"
        yield "updates differ", f"{summary}, {self._where(updates)}{agree}"

    def _before_clipping(self) -> Iterator[tuple[str, str]]:
        ours, theirs = self._ours["clipped"], self._theirs["clipped"]
        allowed = self._compared[GRADIENT].tolerance.shape
        for (old, limit), (new, _) in zip(ours, theirs) if len(ours) == len(theirs) else ():
            # Below the limit, the gradients have spoken for themselves.
            if min(old, new) > limit and abs(new / old - 1) > allowed:
                summary = f"the gradients' norm is {self._times(new / old)} before it is clipped"
                yield f"gradients scaled by {_steady(new / old)}", f"{summary}; clipping hides that"

    def _sampled_updates(self) -> Deviation:
        """Returns the sampled updates as one, whether or not their gradients agreed."""
        kind = MASTER if self._ours[MASTER] and self._theirs[MASTER] else UPDATE
        unsure = {str(it.index) for it in self._compared[GRADIENT].deviations if not it.is_telling}
        pairs = [
            pair
            for index, copies in self._ours[kind].items()
            if index not in unsure
            for other in self._theirs[kind].get(index, ())[:1]
            for pair in zip(copies[0]["values"], other["values"])
        ]
        good, seen = [old for old, _ in pairs], [new for _, new in pairs]
        return Deviation(0, good, seen, norm(good))

    def _updates_follow(self, factor: float) -> bool:
        updates = self._sampled_updates()
        return updates.error(factor) < min(0.1, updates.error() / 2)

    def _updates_move(self) -> bool:
        return self._sampled_updates().error() > 0.1

    def _about_the_loss(self) -> str:
        old, new = self._ours["loss"], self._theirs["loss"]
        if old is None or new is None:
            return ""
        if math.isclose(old, new, rel_tol=self._compared[GRADIENT].tolerance.size / 10):
            return "; the loss is the same"
        return f"; the loss is {new:.6g}, not {old:.6g}"

    def _times(self, factor: float) -> str:
        """Returns words such as "0.25x that of v1 (1 / 4 accumulation steps)"."""
        ranks, batches = self._good["ranks"], self._ours["backwards"]
        scale = max(self._ours["scale"], self._theirs["scale"])
        known = [
            (ranks, f"the world size of {ranks}"),
            (batches, f"{batches} accumulation steps"),
            (scale, f"the loss scale of {scale:.12g}"),
            (ranks * batches * (min(ranks, batches) > 1), f"({ranks} ranks x {batches} steps)"),
        ]
        size, over = (factor, "") if abs(factor) > 1 else (1 / factor, "1 / ")
        fitting = [over + words for it, words in known if it > 1 and abs(size / it - 1) <= 0.02]
        hint = f" ({' or '.join(fitting)})" if fitting else ""
        digits = max(3, 2 - math.floor(math.log10(abs(factor - 1) or 1)))
        shown = f"{factor:.0f}" if abs(factor) >= 1000 else f"{factor:.{digits}g}"
        return f"{shown}x that of {self._label}{hint}"


def gradient_norm(step: Step) -> float:
    """Returns the norm of all gradients, as the optimizer got them."""
    return math.sqrt(sum(copies[0]["totals"][0] for copies in step[GRADIENT].values()))


def _clipping(step: Step) -> float:
    """Returns the factor by which the step's gradients were clipped, if they all were at once."""
    size, limit = step["clipped"][0] if len(step["clipped"]) == 1 else (0, 0)
    if not 0 < limit < size < math.inf:
        return 1.0
    # A call may have been made, and have left the gradients as they were.
    is_idle = abs(gradient_norm(step) - size) < (size - limit) / 100
    return 1.0 if is_idle else float(limit / size)


def _steady(factor: float) -> str:
    """Returns a factor as every run gives it. Two digits alone would split runs at 1 / 8."""
    size = max(abs(factor), 1 / abs(factor))
    for whole in (2 ** round(math.log2(size)), round(size)):
        if whole > 1 and abs(size / whole - 1) < 0.03:
            factor = math.copysign(whole if abs(factor) > 1 else 1 / whole, factor)
            break
    return f"{factor:.2g}"


def _by(off: Sequence[Deviation]) -> str:
    worst = max(it.percent for it in [it for it in off if it.is_telling] or off)
    return f"by up to {worst:.2g}%" if worst < 99.5 else "wholly"
