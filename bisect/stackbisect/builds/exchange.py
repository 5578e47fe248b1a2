"""One build's dealings with the store. Whatever goes wrong there, the build is compiled instead."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from stackbisect.builds import cpu
from stackbisect.builds.cpu import Flags
from stackbisect.builds.shipping import Shipment, UnfitBuildError
from stackbisect.cache import fill_once
from stackbisect.errors import InfraError
from stackbisect.stores.store import Store


class Exchange:
    """`notes` are for the user, and lack only the name of the build."""

    def __init__(self, store: Store, shipment: Shipment) -> None:
        self._store, self._shipment = store, shipment
        self.notes: list[str] = []
        self._offered: list[Flags] = []
        try:
            self._offered = shipment.offered(store)
        except InfraError as error:
            self.notes.append(f"the store could not be asked for it: {error.cause}")

    def offers(self, cpus: Iterable[Flags]) -> bool:
        return any(flags in self._offered for flags in cpus)

    def take(self, entries: Mapping[Flags, Path]) -> Flags | None:
        """Fill the first of `entries` that the store can. They are by CPU, this host's first."""
        own = next(iter(entries))
        for flags in (it for it in entries if it in self._offered):
            try:
                fill_once(entries[flags], partial(self._shipment.receive, self._store, flags))
            except (UnfitBuildError, InfraError) as error:
                why = error.cause if isinstance(error, InfraError) else f"{error}."
                self.notes.append(f"the store's build is not used: {why}")
                self._offered.remove(flags)  # So that a sound one replaces it.
            else:
                lesser = f", as compiled for a CPU with {cpu.listed(flags)}" * (flags != own)
                self.notes.append(f"taken from the store{lesser}")
                return flags
        with suppress(ValueError):
            lacking = min((sorted({*flags} - {*own}) for flags in self._offered), key=len)
            self.notes.append(
                f"the store's build needs {cpu.listed(lacking)}, which this CPU lacks"
            )
        return None

    def give(self, flags: Flags, entry: Path) -> None:
        if flags not in self._offered:
            try:
                self._shipment.send(self._store, flags, entry)
            except InfraError as error:
                self.notes.append(self._store.note_refusal("the build", error))
