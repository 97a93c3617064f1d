"""The frozen weights that a LoRA checkpoint leaves to its base: which they are, and finding them again."""

import os
from collections.abc import Callable
from pathlib import Path

import jax.numpy as jnp
from flax.traverse_util import flatten_dict

from jaxlm.errors import UserError
from jaxlm.model import Params
from jaxlm.model.params import weights_fingerprint
from jaxlm.model.quantization import Quantized
from jaxlm.run.folder import RunFolder
from jaxlm.storage.places import is_url
from jaxlm.train.checkpoints import Borrowed


def shared_names(first: Params, base: Params, frozen: frozenset[str]) -> tuple[str, ...]:
    """The frozen parameters that start as the base's. A table with new embeddings is not among them."""
    ours, theirs = (flatten_dict(tree, sep="/") for tree in (first, base))
    return tuple(
        name
        for name in sorted(frozen & ours.keys() & theirs.keys())
        if isinstance(ours[name], Quantized)
        or ours[name] is theirs[name]
        or jnp.array_equal(ours[name], theirs[name])
    )


def addresses(base: str, folder: RunFolder) -> tuple[str, ...]:
    """The base's absolute path and its path from the run, so that the run may move alone or with its base."""
    path = Path(base).expanduser()
    if is_url(base) or not path.exists():
        return (base,)
    path = path.resolve()
    if is_url(str(folder)):
        return (str(path),)
    return str(path), os.path.join(os.curdir, os.path.relpath(path, folder.path.resolve()))


def find_base(folder: RunFolder, borrowed: Borrowed, read: Callable[[str], Params]) -> tuple[str, Params]:
    """Where the base is now, and its weights. `read` gives a MODEL's in float32."""
    names = [
        os.path.normpath(folder.path.resolve() / name) if name.startswith(os.curdir) else name
        for name in borrowed.addresses
    ]
    moved_to = folder.read_latest_config().base
    if moved_to and moved_to != folder.read_record().config.base:
        names.append(addresses(moved_to, folder)[0])
    faults = []
    for name in dict.fromkeys(names):
        try:
            params = read(name)
        except UserError as error:
            faults.append(f"{name} is gone or unreadable ({str(error).partition('. ')[0].rstrip('.')})")
            continue
        if weights_fingerprint(params) == borrowed.weights:
            return name, params
        faults.append(f"{name} has changed since")
    raise UserError(
        f"{folder} holds only what LoRA trained, and its base {', and '.join(faults)}. "
        f"Restore the base, or say where it is now under `base` in {folder}/config.toml."
    )
