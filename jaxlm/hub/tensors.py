"""Map a Hugging Face checkpoint's tensors to the decoder's parameters, and back."""

from dataclasses import dataclass

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from jaxlm.hub.families import FAMILIES
from jaxlm.hub.settings import Settings
from jaxlm.model import ModelConfig, Params, parameter_shapes

# A parameter's name within its module → its name in transformers. Embeddings are parameters with no module.
LEAVES = {"": "weight", "/kernel": "weight", "/scale": "weight", "/bias": "bias"}


@dataclass(frozen=True)
class Tensor:
    """One tensor of a checkpoint. A fused one concatenates several parameters along their last axis."""

    paths: tuple[str, ...]
    part_shape: tuple[int, ...]
    transposed: bool
    expert: int | None = None
    """Its index in a parameter of stacked experts, whose first axis `part_shape` leaves out."""

    @property
    def shape(self) -> tuple[int, ...]:
        joined = (*self.part_shape[:-1], self.part_shape[-1] * len(self.paths))
        return joined[::-1] if self.transposed else joined

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    def split(self, stored: np.ndarray) -> dict[str, np.ndarray]:
        parts = np.split(stored.T if self.transposed else stored, len(self.paths), axis=-1)
        return dict(zip(self.paths, parts, strict=True))

    def join(self, params: dict[str, jax.Array], dtype: np.dtype) -> np.ndarray:
        """Build the tensor, in the C order that safetensors needs. A bias that the model lacks is zero."""
        place = ... if self.expert is None else self.expert
        parts = [
            np.asarray(params[path][place]) if path in params else np.zeros(self.part_shape)
            for path in self.paths
        ]
        joined = np.concatenate(parts, axis=-1)
        return np.ascontiguousarray(joined.T if self.transposed else joined, dtype)


def abstract_params(config: ModelConfig) -> Params:
    """Each parameter's shape, and the dtype that it is held in."""
    params = parameter_shapes(config)
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, config.compute_dtype), params)


def checkpoint_tensors(settings: Settings, config: ModelConfig) -> dict[str, Tensor]:
    """What a checkpoint with this config.json holds, by name."""
    family, params = FAMILIES[settings["model_type"]], flatten_dict(abstract_params(config), sep="/")
    biased = family.biased_modules(settings)
    tensors = {}
    for theirs, ours in family.modules.items():
        for n in range(config.layers if "{n}" in theirs else 1):
            parent, slash, names = ours.format(n=n).rpartition("/")
            modules = names.split("+")
            for leaf, suffix in LEAVES.items():
                paths = tuple(parent + slash + module + leaf for module in modules)
                if paths[0] not in params or (suffix == "bias" and modules[0] not in biased):
                    continue
                shape = params[paths[0]].shape
                if "{e}" in theirs:
                    for e in range(shape[0]):
                        tensors[f"{theirs.format(n=n, e=e)}.{suffix}"] = Tensor(paths, shape[1:], True, e)
                else:
                    transposed = family.transposed and leaf == "/kernel"
                    tensors[f"{theirs.format(n=n)}.{suffix}"] = Tensor(paths, shape, transposed)
    return tensors
