"""Shared keys and values, as in the small Gemma 4: the last layers read those of earlier ones.

They travel in Flax collections, so that a block's arguments are the same in every model.
"""

from jaxlm.errors import UserError
from jaxlm.kernels.arrays import Keys, Queries
from jaxlm.model.parts import GIVEN, Part

LENT = "lent"
"""The Flax collection that carries them out of a block. It is mutable only in one that lends."""


def lend(attention: Part, keys: Keys, values: Keys) -> None:
    """Offer all that the layer's queries read, which with a cache is the whole cache."""
    if attention.is_mutable_collection(LENT):
        attention.put_variable(LENT, "keys_and_values", (keys, values))


def borrow(attention: Part, queries: Queries) -> tuple[Keys, Keys]:
    """What the last earlier layer of this kind has lent."""
    if attention.is_initializing():  # only shapes matter
        placeholder = queries[:, : attention.config.num_kv_heads]
        return placeholder, placeholder
    if not attention.has_variable(GIVEN, "keys_and_values"):
        raise UserError(
            "Your own part gives shared_kv_layers no keys and values. Override `attend`, and not `__call__`."
        )
    return attention.variables[GIVEN]["keys_and_values"]
