"""`stackbisect cache show` and `stackbisect cache prune`."""

import argparse
from collections import Counter
from datetime import UTC, datetime

from stackbisect.cache import trimming
from stackbisect.cache.files import cache_root
from stackbisect.cache.limit import LIMIT_VARIABLE, parse_size, size_limit
from stackbisect.cache.survey import KINDS, Survey, kept_sizes, survey
from stackbisect.cli.terminal import Terminal
from stackbisect.errors import ExitCode, UsageError
from stackbisect.wording import count, size_of

_ROW = "{:<13} {:>9} {:>8} {:>7}  {}"


def show(_: argparse.Namespace, terminal: Terminal) -> ExitCode:
    with terminal.activity("measuring the cache"):
        found, kept, limit = survey(), kept_sizes(), size_limit()
    sizes = found.sizes(found.items)
    of_limit = f"of {size_of(limit)}" if limit else "with no limit"
    terminal.say(f"{cache_root()}: {size_of(sizes.total())} {of_limit} ({LIMIT_VARIABLE})")
    terminal.say(_ROW.format("kind", "size", "entries", "in use", "oldest use"))
    terminal.document = {
        "schema": 1,
        "job": "cache",
        "directory": str(cache_root()),
        "limit": limit,
        "size": sizes.total(),
        "kinds": [_show_kind(terminal, found, kind, sizes[kind]) for kind in KINDS],
        "kept": kept,
    }
    listed = ", ".join(f"{name} {size_of(size)}" for name, size in kept.items())
    terminal.say(f"never removed, and not counted: {listed}")
    return ExitCode.OK


def prune(args: argparse.Namespace, terminal: Terminal) -> ExitCode:
    target = 0 if args.all else size_limit() if args.to is None else parse_size(args.to, "--to")
    if target is None:
        raise UsageError(f"{LIMIT_VARIABLE} sets no limit to prune to.", "Give --to SIZE or --all.")
    with terminal.activity("pruning the cache"):
        done = trimming.prune(target, args.dry_run)
    removed, freed = Counter(item.kind for item in done.removed), done.before - done.after
    verb, left = ("would free", "would be") if args.dry_run else ("freed", "is")
    for kind in filter(removed.get, KINDS):
        terminal.say(f"{kind:<13} {size_of(freed[kind]):>9}  {count(removed[kind], 'item')}")
    in_use = ", which runs are using" if done.size > target else ""
    terminal.say(f"{verb} {size_of(done.freed)}; {size_of(done.size)} {left} left{in_use}")
    terminal.document = {
        "schema": 1,
        "job": "cache-prune",
        "directory": str(cache_root()),
        "dry_run": args.dry_run,
        "target": target,
        "freed": done.freed,
        "size": done.size,
        "removed": [
            {"kind": item.kind, "path": str(item.path.relative_to(cache_root()))}
            for item in done.removed
        ],
    }
    return ExitCode.OK


def _show_kind(terminal: Terminal, found: Survey, kind: str, size: int) -> dict[str, object]:
    items = [item for item in found.items if item.kind == kind]
    in_use = sum(item.in_use for item in items)
    times = [item.used for item in items if item.used and not item.in_use]
    oldest = datetime.fromtimestamp(min(times), UTC) if times else None
    day = f"{oldest.astimezone():%Y-%m-%d %H:%M}" if oldest else ""
    terminal.say(_ROW.format(kind, size_of(size), len(items), in_use, day).rstrip())
    return {
        "kind": kind,
        "size": size,
        "entries": len(items),
        "in_use": in_use,
        "oldest_use": oldest.isoformat(timespec="seconds") if oldest else None,
    }
