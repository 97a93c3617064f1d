"""FP8 checkpoints, such as Ministral 3's: weights are multiplied out by their scales as they are read."""

from functools import partial

import numpy as np
from jaxtyping import Float

from jaxlm.hub.files import FP8, StoredTensor
from jaxlm.hub.layer_settings import Settings

Tensors = dict[str, StoredTensor]


def without_fp8(settings: Settings) -> Settings:
    """The config.json of the model once its weights are dequantised."""
    method = settings.get("quantization_config")
    is_fp8 = isinstance(method, dict) and method.get("quant_method") == "fp8"
    return {key: each for key, each in settings.items() if not (is_fp8 and key == "quantization_config")}


def dequantised(stored: Tensors) -> Tensors:
    """The tensors in float32 where they have a scale for the whole matrix, or for each of its even blocks."""
    tensors = dict(stored)
    for key, weights in stored.items():
        scales = stored.get(f"{key}_scale_inv")
        if weights.dtype != FP8 or len(weights.shape) != 2 or not scales or "F" not in scales.dtype:
            continue
        rows, columns = grid = (1, 1, *scales.shape)[-2:]
        if 0 not in grid and weights.shape[0] % rows == weights.shape[1] % columns == 0:
            tensors[key] = StoredTensor(weights.shape, "F32", partial(_scaled, weights, scales, *grid))
            del tensors[f"{key}_scale_inv"]
            tensors.pop(f"{key.removesuffix('weight')}activation_scale", None)  # activations are not rounded
    return tensors


def _scaled(weights: StoredTensor, scales: StoredTensor, rows: int, columns: int) -> Float[np.ndarray, "_ _"]:
    blocks = weights.read().astype(np.float32).reshape(rows, weights.shape[0] // rows, columns, -1)
    return (blocks * scales.read().astype(np.float32).reshape(rows, 1, columns, 1)).reshape(weights.shape)
