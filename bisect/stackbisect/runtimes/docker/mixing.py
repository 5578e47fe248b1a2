"""Makes the environments that lie between two images: one of them, with some of the other's."""

from collections.abc import Collection

from stackbisect.config.cell import Base, BaseKind, Cell, Packages
from stackbisect.runtimes.differences import REST, Difference, Kind, Place, between
from stackbisect.runtimes.docker.survey import Survey


def image_differences(old: Survey, new: Survey) -> list[Difference]:
    return [
        *between(Kind.SETTING, old.parts, new.parts),
        *between(Kind.LIBRARY, old.libraries, new.libraries),
        *between(Kind.PYPI, old.pip, new.pip),
        *between(Kind.APT, old.apt, new.apt),
        *between(Kind.VARIABLE, old.variables, new.variables),
    ]


class ImageMixer:
    """Variables can be set and unset, and packages added. All else, torch included, is the one
    difference `REST`: with it the mixture starts from the new image, and undoes the others."""

    def __init__(self, old: Survey, new: Survey) -> None:
        self._old, self._new = old, new
        self._rest = Difference(Kind.SETTING, REST, old.name, new.name)
        self.units = list(filter(_can_be_moved, image_differences(old, new)))
        if old.id != new.id:
            self.units.append(self._rest)
        self.old, self.new = self.mix([]), self.mix(self.units)

    def mix(self, chosen: Collection[Difference]) -> Place:
        start, other = (self._new, self._old) if self._rest in chosen else (self._old, self._new)
        moved = self._moved(chosen)

        def names(kind: Kind) -> list[str]:
            return [it.name for it in moved if it.kind is kind]

        variables = names(Kind.VARIABLE)
        cell = Cell(
            "image",
            cuda=start.observed.cuda if start.observed.cuda and other.observed.cuda else None,
            base=Base(BaseKind.OWN, start.name),
            env={name: other.variables[name] for name in variables if name in other.variables},
            # An archive keeps only the newest version of an apt package.
            packages=Packages(
                pip=tuple(f"{name}=={other.pip[name]}" for name in names(Kind.PYPI)),
                apt=tuple(names(Kind.APT)),
            ),
        )
        return Place(cell, unset=tuple(name for name in variables if name not in other.variables))

    def taken(self, chosen: Collection[Difference]) -> list[Difference]:
        moved = self._moved(chosen)
        return [it for it in self.units if (it in moved) != (self._rest in chosen)]

    def _moved(self, chosen: Collection[Difference]) -> list[Difference]:
        """Those that are changed in the image that it starts from. No package can be removed."""
        from_new = self._rest in chosen
        wanted = [it for it in self.units if it != self._rest and (it in chosen) != from_new]
        return [it for it in wanted if it.kind is Kind.VARIABLE or (it.old if from_new else it.new)]


def _can_be_moved(it: Difference) -> bool:
    if it.kind is Kind.APT:
        return None in (it.old, it.new)
    return it.kind is Kind.VARIABLE or (it.kind is Kind.PYPI and it.name != "torch")
