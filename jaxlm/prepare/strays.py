"""Stray guesses of the language identifier, which should not each be split, mixed and scored on their own."""

import numpy as np

from jaxlm.languages import UNKNOWN_LANGUAGE
from jaxlm.prepare.index import Index
from jaxlm.prepare.parts import Outcome

MOST_DOCUMENTS, MOST_SHARE = 100, 0.01


def regroup_strays(index: Index) -> None:
    """A few documents of an unsure or rare guess join the group of the main language in their script.

    They keep their own language, for the report.
    """
    rows, kept = index.rows, index.having(Outcome.TRAIN)
    groups = index.by_name("group", kept[rows["group"][kept] == rows["language"][kept]])
    sizes = {
        name: int(rows["bytes"][own].sum()) for name, own in groups.items() if rows["is_guessed"][own].any()
    }
    for name, size in sizes.items():
        alike = (other for other in sizes if name == UNKNOWN_LANGUAGE or other[3:8] == name[3:8])
        main, own = max(alike, key=sizes.__getitem__), groups[name]
        if size < MOST_SHARE * sizes[main] and len(own) < MOST_DOCUMENTS and np.all(rows["is_guessed"][own]):
            rows["group"][own] = index.names.index(main)
