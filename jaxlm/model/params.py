"""The tree of parameters, and its subsets by path, such as `layer_0/mlp/up/kernel`."""

import fnmatch
from collections.abc import Sequence
from typing import Any

from flax.traverse_util import flatten_dict, unflatten_dict

from jaxlm.errors import UserError

Params = dict[str, Any]
VOCABULARY_TABLES = ("embedding", "head")


def without(params: Params, names: frozenset[str]) -> Params:
    kept = {name: leaf for name, leaf in flatten_dict(params, sep="/").items() if name not in names}
    return unflatten_dict(kept, sep="/")


def overlay(params: Params, changed: Params) -> Params:
    return unflatten_dict(flatten_dict(params) | flatten_dict(changed))


def matching(names: Sequence[str], patterns: Sequence[str], setting: str) -> set[str]:
    """A pattern is a glob over whole steps of a path: `mlp`, `layer_[0-3]` or `attention/query`."""
    matched: set[str] = set()
    for pattern in patterns:
        found = {name for name in names if fnmatch.fnmatchcase(f"/{name}/", f"*/{pattern}/*")}
        if not found:
            examples = ", ".join(dict.fromkeys([*names[:3], *names[-2:]]))
            raise UserError(
                f"adapt.{setting}: {pattern!r} matches no parameter. Their names are like {examples}."
            )
        matched |= found
    return matched
