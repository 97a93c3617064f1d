"""Map a Hugging Face checkpoint's tensors to the decoder's parameters, and back."""

from dataclasses import dataclass

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from jaxlm.hub.families import BARE_PARAMETERS, FAMILIES, STACKED_EXPERTS
from jaxlm.hub.settings import Settings
from jaxlm.model import ModelConfig, Params, parameter_shapes

# A parameter's name within its module → its name in transformers. Embeddings are parameters with no module.
LEAVES = {"": "weight", "/kernel": "weight", "/scale": "weight", "/bias": "bias"}


@dataclass(frozen=True)
class Tensor:
    """One tensor of a checkpoint. A fused one concatenates several parameters along their last axis."""

    paths: tuple[str, ...]
    part_shapes: tuple[tuple[int, ...], ...]
    transposed: bool
    """Whether its last two axes are swapped."""
    expert: int | None = None
    """Its index in a parameter of stacked experts, whose first axis `part_shapes` leaves out."""

    @property
    def bounds(self) -> list[int]:
        """Where each part starts along the last axis, and where the last one ends."""
        return np.cumsum([0, *(shape[-1] for shape in self.part_shapes)]).tolist()

    @property
    def shape(self) -> tuple[int, ...]:
        joined = (*self.part_shapes[0][:-1], self.bounds[-1])
        return (*joined[:-2], *joined[:-3:-1]) if self.transposed else joined

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    def split(self, stored: np.ndarray) -> dict[str, np.ndarray]:
        parts = np.split(stored.swapaxes(-1, -2) if self.transposed else stored, self.bounds[1:-1], axis=-1)
        return dict(zip(self.paths, parts, strict=True))

    def join(self, params: dict[str, jax.Array], dtype: np.dtype) -> np.ndarray:
        """Build the tensor, in the C order that safetensors needs. A bias that the model lacks is zero."""
        place = ... if self.expert is None else self.expert
        parts = [
            np.asarray(params[path])[place] if path in params else np.zeros(shape)
            for path, shape in zip(self.paths, self.part_shapes, strict=True)
        ]
        joined = np.concatenate(parts, axis=-1)
        return np.ascontiguousarray(joined.swapaxes(-1, -2) if self.transposed else joined, dtype)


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
                shapes = tuple(params[path].shape for path in paths)
                if "{e}" in theirs:
                    for e in range(shapes[0][0]):
                        tensors[f"{theirs.format(n=n, e=e)}.{suffix}"] = Tensor(
                            paths, (shapes[0][1:],), True, e
                        )
                elif theirs.endswith(BARE_PARAMETERS):
                    tensors[theirs.format(n=n)] = Tensor(paths, shapes, theirs.endswith(STACKED_EXPERTS))
                else:
                    transposed = family.transposed and leaf == "/kernel"
                    tensors[f"{theirs.format(n=n)}.{suffix}"] = Tensor(paths, shapes, transposed)
    return tensors
