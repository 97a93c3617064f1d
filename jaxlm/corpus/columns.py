"""Selecting the languages of a corpus that the user asks for."""

import difflib
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Self

from jaxlm.errors import UserError
from jaxlm.languages import find_among, language_label


@dataclass(frozen=True)
class Selection:
    """The languages to read: all if there are none."""

    languages: tuple[str, ...] = ()
    reference: str | None = None

    @classmethod
    def of(cls, languages: Iterable[str] | None, reference: str | None = None) -> Self:
        return cls(tuple(name.strip() for name in languages or ()), reference)

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.languages, *([self.reference] if self.reference else []))

    def may_want(self, language: str) -> bool:
        return not self.languages or any(find_among(name, [language]) for name in self.names)

    def among(self, available: Collection[str], source: object) -> list[str]:
        for name in self.languages:
            if not find_among(name, available):
                label = language_label(name)
                near = listed(difflib.get_close_matches(label, available, n=8, cutoff=0), len(available))
                raise UserError(f"{source} has no {label}. Choose among those it has: {near}.")
        if not self.languages:
            return list(available)
        return list(dict.fromkeys(filter(None, (find_among(name, available) for name in self.names))))


def listed(names: Collection[object], total: int | None = None, most: int = 8) -> str:
    shown = [str(name) for name in names][:most]
    more = (total or len(names)) - len(shown)
    return ", ".join(shown) + (f" and {more} more" if more else "")
