"""Find, read and write the files of a Hugging Face checkpoint."""

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from jaxlm.errors import UserError
from jaxlm.tokenizers.hub import download
from jaxlm.tokenizers.settings import read_json

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
HEAD = "lm_head.weight"
FLOATS, FP8 = ("F64", "F32", "F16", "BF16"), "F8_E4M3"


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    dtype: str
    """As safetensors names it, such as BF16."""
    read: Callable[[], np.ndarray]

    @property
    def nbytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8


def fetch(name: str | Path, patterns: Sequence[str], show_progress: bool = False) -> Path:
    """A local folder as it is, or the cached folder of a hub id with the files that match."""
    path = Path(name).expanduser()
    if name and path.is_dir():
        return path
    if path.is_file():
        raise UserError(
            f"{name} is a file. Give the folder that holds {CONFIG} and the weights, or a .gguf file."
        )
    if isinstance(name, Path) or not name or name.startswith(("/", ".", "~")):
        raise UserError(f"There is no model folder at '{name}'. Check the path, or give a hub id.")
    return download(name, patterns, show_progress)


def has_weights(name: str | Path) -> bool:
    folder = fetch(name, [CONFIG, WEIGHTS, INDEX], show_progress=True)
    return (folder / WEIGHTS).exists() or (folder / INDEX).exists()


def stored_tensors(name: str | Path, folder: Path) -> dict[str, StoredTensor]:
    """Every tensor of a checkpoint, from the files' headers alone."""
    return {key: each for path in _weight_files(name, folder) for key, each in tensors_in(path).items()}


def tensors_in(path: Path) -> dict[str, StoredTensor]:
    def read(key: str) -> np.ndarray:
        with _opened(path) as file:
            return _read_fp8(path, key) if file.get_slice(key).get_dtype() == FP8 else file.get_tensor(key)

    with _opened(path) as file:
        headers = {key: file.get_slice(key) for key in file.offset_keys()}
        return {
            key: StoredTensor(tuple(header.get_shape()), header.get_dtype(), partial(read, key))
            for key, header in headers.items()
        }


def _read_fp8(path: Path, key: str) -> np.ndarray:
    """safetensors gives this type to PyTorch alone."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))[key]
        start, end = header["data_offsets"]
        return np.fromfile(file, jnp.float8_e4m3fn, end - start, offset=start).reshape(header["shape"])


def write_tensors(tensors: dict[str, np.ndarray], path: Path) -> None:
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, {"format": "pt"})
    except SafetensorError as error:  # such as a full disk
        raise OSError(str(error)) from error
    path.chmod(mode)  # safetensors lets only the owner read it


def _weight_files(name: str | Path, folder: Path) -> list[Path]:
    files = [WEIGHTS]
    if (folder / INDEX).exists() and not (folder / WEIGHTS).exists():
        places = read_json(folder / INDEX).get("weight_map")
        files = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
        if not files or any(Path(file).name != file for file in files):
            raise UserError(f"{folder / INDEX} does not list files of its own folder. Fetch it again.")
    if not all((folder / file).exists() for file in files):
        folder = fetch(name, files, show_progress=True)
    missing = [file for file in files if not (folder / file).exists()]
    if missing == [WEIGHTS]:
        raise UserError(
            f"{name} has no {WEIGHTS}, and jaxlm reads no pickles (.bin). "
            "Load it in transformers and call save_pretrained, or give the path of a .gguf file."
        )
    if missing:
        raise UserError(f"{name} lacks {missing[0]}, which its index lists. Fetch it again.")
    return [folder / file for file in files]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        # A memory map would keep the whole file resident beside the weights.
        with safe_open(path, "numpy", backend="pread") as file:
            yield file
    except SafetensorError as error:
        raise UserError(f"{path} is damaged or incomplete ({error}). Fetch it again.") from error
