"""Filters: the steps that edit or drop documents. `on_prose` makes a `Filter` of a built-in rule."""

from jaxlm.prepare.filters.protocol import Dropped, Filter, FilterChain

__all__ = ["Dropped", "Filter", "FilterChain"]
