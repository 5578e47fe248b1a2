"""Chooses what is laid over the user's own Python for each release of an axis."""

from pathlib import Path

from stackbisect.model.wording import some_of
from stackbisect.runner.context import RunContext
from stackbisect.runtimes.import_check import can_import
from stackbisect.runtimes.overlay.followers import conflicts
from stackbisect.runtimes.overlay.runtime import OverlayRuntime
from stackbisect.runtimes.packages.catalog import Release
from stackbisect.runtimes.packages.differences import EnvironmentSpec
from stackbisect.runtimes.packages.lock import Lock, by_name
from stackbisect.workflows.environment.axis_plan import Axis


def nearest_overlay(
    context: RunContext, axis: Axis, release: Release, anchor: Lock, log: Path
) -> EnvironmentSpec:
    """Returns the user's environment with the release, and with what must follow it.

    Followers are those of `anchor`, or the axis's spare pins, where these fit. Others are taken as
    of the release's date, unless it can be imported only with today's.
    """
    runtime, name = axis.runtime, axis.package.name
    assert isinstance(runtime, OverlayRuntime)
    pin, followed = axis.pin(release), _followers(runtime, anchor, name)
    preferred = [*(by_name(axis.spare) | by_name(followed)).values()]

    def works(lock: Lock) -> bool:
        return can_import(runtime.prepare(axis.cell, context.progress, log, lock), name, log)

    lock = runtime.lock_with(pin, log, release.soon_after, preferred)
    is_new = not {*_followers(runtime, lock, name)} <= {*preferred}
    if release.published and is_new and not works(lock):
        todays = runtime.lock_with(pin, log, None, preferred)
        lock = todays if todays != lock and works(todays) else lock
    label, theirs = axis.label(release), runtime.theirs
    if (moved := _followers(runtime, lock, name)) and moved != followed:
        context.progress.say(f"laid with {label}: {some_of(moved)}")
    unfit = conflicts(runtime.packages(lock, log), runtime.python.markers, theirs)
    for package, needed in unfit:
        context.progress.say(
            f"warning: with {label}, {package} lacks the {needed} that it asks for"
        )
    return EnvironmentSpec(axis.cell, lock)


def _followers(runtime: OverlayRuntime, lock: Lock, name: str) -> list[str]:
    own = runtime.own_lock.pip
    return [pin for pin in lock.pip if pin not in own and pin != lock.pins.get(name)]
