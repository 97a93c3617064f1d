"""Filters: the steps that edit or drop documents. A user's own has the same form as those built in."""

from jaxlm.prepare.filters.protocol import Dropped, Filter, FilterChain

__all__ = ["Dropped", "Filter", "FilterChain"]
