"""What the decoder's parts share, and how a config puts a user's class in the place of ours."""

import dataclasses
import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import pydantic
from flax import linen as nn
from jaxtyping import Array, Float

from jaxlm.config import Config, import_object
from jaxlm.errors import UserError
from jaxlm.model.config import LayerConfig, ModelConfig
from jaxlm.model.part_configs import PartConfig, Parts

LOSSES, METRICS = "losses", "metrics"
"""The Flax collections that carry them out of the model."""
GIVEN = "given"
"""The Flax collection that brings a block what the decoder made for it, beside the residual stream."""

Value = Float[Array, ""] | Float[Array, " batch"] | Float[Array, "batch time"] | float

_last_imported: dict[str, Any] = {}


class LayerIndexNeeded(Exception):
    """A trace that was meant for several layers depends on which one it is."""


class Part(nn.Module):
    """A piece of the decoder. The annotated fields of a subclass are its options in a config."""

    config: ModelConfig

    axes: ClassVar[dict[str, tuple[str | None, ...]]] = {}
    """The name of a parameter or a linear layer → the logical axes by which it is sharded."""

    @property
    def layer_index(self) -> int | None:
        """From 0. None outside the layers, as for the final norm."""
        if not isinstance(self.config, LayerConfig):
            return None
        if self.config.index is None:
            raise LayerIndexNeeded
        return self.config.index

    @nn.nowrap
    def add_loss(self, name: str, value: Value) -> None:
        """Add a term to the training loss, and log it. The layers' terms of one name are summed."""
        self._record(LOSSES, name, value)

    @nn.nowrap
    def add_metric(self, name: str, value: Value) -> None:
        """Log a value. The layers' values of one name are averaged."""
        self._record(METRICS, name, value)

    @nn.nowrap
    def flops_per_token(self, length: int) -> int | None:
        """Its FLOPs, forward and backward, at this length. None counts 6 for each matrix weight."""
        return None

    @nn.nowrap
    def _record(self, collection: str, name: str, value: Value) -> None:
        if self.is_mutable_collection(collection):
            # Not `sow`, which would refuse a name that a parameter has too.
            earlier = self.get_variable(collection, name, ())
            self.put_variable(collection, name, (*earlier, jnp.asarray(value, jnp.float32)))


def make_part(config: ModelConfig, role: str, ours: type[nn.Module], name: str | None = None) -> Any:
    """Build the user's part in this role, if this layer has one, and else the built-in one."""
    kind, options = part_class(config, role, ours)
    return kind(config, **options, name=name or role)


def unbound_part(config: ModelConfig, role: str, ours: type[nn.Module]) -> Any:
    """`make_part` outside any Flax module."""
    kind, options = part_class(config, role, ours)
    return kind(config, **options, parent=None)


def empty_cache_of(config: ModelConfig, role: str, ours: Any, batch_size: int, capacity: int) -> Any:
    """A part's empty cache. A module with no `empty_cache` gets the built-in one."""
    part = unbound_part(config, role, ours)
    return getattr(type(part), "empty_cache", ours.empty_cache)(part, batch_size, capacity)


def part_class(config: ModelConfig, role: str, ours: Any = None) -> tuple[Any, dict[str, Any]]:
    """The class in this role, and the values of its options."""
    part = config.own_parts.get(role)
    if part is None or (part.layers is not None and not isinstance(config, LayerConfig)):
        return ours, {}
    kind, options = _load(role, part)
    return kind, dict(options)


def check_parts(config: ModelConfig) -> ModelConfig:
    """Import the parts and check their options. These come back normalised, without defaults."""
    checked = {}
    for role, part in config.own_parts.items():
        options = _load(role, part)[1].model_dump(mode="json", exclude_defaults=True)
        if getattr(config.parts, role):
            checked[role] = PartConfig(code=part.code, layers=part.layers, options=options)
    return config.model_copy(update={"parts": Parts(**checked)}) if checked else config


def own_classes(config: ModelConfig) -> tuple[Any, ...]:
    """Import the user's classes. Call it before a `jit` keyed by the config, in case one was redefined."""
    return tuple(map(_import_class, config.user_code))


def _import_class(code: str) -> Any:
    kind = import_object(code)
    if _last_imported.get(code, kind) is not kind:  # reloaded, or defined again in a notebook
        jax.clear_caches()  # the config is equal, so `jit` would go on running the old class
    _last_imported[code] = kind
    return kind


def _load(role: str, part: PartConfig) -> tuple[Any, Config]:
    kind = _import_class(part.code)
    if not callable(kind):
        raise UserError(f"{part.code} is not a Flax module. Subclass the {role} that jaxlm.model has.")
    is_module = isinstance(kind, type) and issubclass(kind, nn.Module)
    schema = _options_of(kind) if is_module else _Options
    if part.options and not schema.model_fields:
        raise UserError(f"{part.code} has no options. Give the class annotated fields, or leave them out.")
    try:
        return kind, schema.parse(part.options)
    except UserError as error:
        raise UserError(f"model.parts.{role}.options of {part.code}: {error}") from None


@functools.cache
def _options_of(kind: type[nn.Module]) -> type[Config]:
    fields: dict[str, Any] = {}
    for field in dataclasses.fields(kind):
        if field.name not in ("config", "parent", "name"):
            default = ... if field.default is dataclasses.MISSING else field.default
            if field.default_factory is not dataclasses.MISSING:
                default = field.default_factory()
            fields[field.name] = (field.type, default)
    return pydantic.create_model(kind.__name__, __base__=_Options, __module__=kind.__module__, **fields)


class _Options(Config):
    model_config = pydantic.ConfigDict(arbitrary_types_allowed=True)
