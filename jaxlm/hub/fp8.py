"""FP8 checkpoints, such as Ministral 3's: weights are multiplied out by their scales as they are read."""

from functools import partial

import numpy as np
from jaxtyping import Float

from jaxlm.hub.files import FLOATS, FP8, StoredTensor
from jaxlm.hub.layer_settings import Settings, unsupported

Tensors = dict[str, StoredTensor]


def without_fp8(settings: Settings) -> Settings:
    """The config.json of the model once its weights are dequantised."""
    method = settings.get("quantization_config")
    is_fp8 = isinstance(method, dict) and method.get("quant_method") == "fp8"
    return {key: each for key, each in settings.items() if not (is_fp8 and key == "quantization_config")}


def dequantised(stored: Tensors, settings: Settings) -> Tensors:
    """The tensors in float32 where they have a scale for the whole matrix, or for each of its blocks."""
    block = (settings.get("quantization_config") or {}).get("weight_block_size") or [128, 128]
    if not isinstance(block, list) or [type(size) is int and size > 0 for size in block] != [True, True]:
        raise unsupported("weight_block_size", block, "Give two whole numbers above 0")
    tensors = dict(stored)
    for key, weights in stored.items():
        scales = stored.get(f"{key}_scale_inv")
        if weights.dtype != FP8 or len(weights.shape) != 2 or not scales or scales.dtype not in FLOATS:
            continue
        # The last block may be short, so the count of scales does not tell a block's size.
        grid = tuple(-(-length // size) for length, size in zip(weights.shape, block, strict=True))
        if scales.shape in (grid, (), (1,), (1, 1)):
            sizes = block if scales.shape == grid else weights.shape
            tensors[key] = StoredTensor(weights.shape, "F32", partial(_scaled, weights, scales, *sizes))
            del tensors[f"{key}_scale_inv"]
            tensors.pop(f"{key.removesuffix('weight')}activation_scale", None)  # activations are not rounded
    return tensors


def _scaled(weights: StoredTensor, scales: StoredTensor, rows: int, columns: int) -> Float[np.ndarray, "_ _"]:
    (height, width), grid = weights.shape, np.atleast_2d(scales.read().astype(np.float32))
    return weights.read().astype(np.float32) * grid[:, np.arange(width) // columns][np.arange(height) // rows]
