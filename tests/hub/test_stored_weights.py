"""Weights that transformers saved in shards, in half precision or in FP8."""

import shutil

import jax
import pytest

from jaxlm.errors import UserError
from jaxlm.hub import export, load_pretrained
from tests.hub.family_cases import (
    IDS,
    TOLERANCE,
    gap,
    run,
    their_logits,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sharded_half_precision_files_load(dtype, saved, reopen, tmp_path):
    import torch

    folder = shutil.copytree(saved("mistral")[2], tmp_path / "model")
    theirs = reopen(folder).to(getattr(torch, dtype))
    (folder / "model.safetensors").unlink()
    theirs.save_pretrained(folder, max_shard_size="20KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    ours = load_pretrained(folder, dtype="float32")
    assert (
        gap(run(ours.config, ours.params, IDS)[0], their_logits(reopen(folder, dtype="float32"))) < TOLERANCE
    )
    held = load_pretrained(folder, dtype="bfloat16")
    assert {leaf.dtype.name for leaf in jax.tree.leaves(held.params)} == {held.config.dtype} == {"bfloat16"}


@pytest.mark.parametrize("block", [None, [16, 8], [20, 28]], ids=["whole", "even", "last_is_short"])
def test_fp8_weights_are_multiplied_by_their_blocks_scales(block, saved, edit_json, tmp_path):
    import safetensors.torch
    import torch
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    folder = shutil.copytree(saved("mistral3")[2], tmp_path / "model")
    tensors = safetensors.torch.load_file(saved("mistral3")[2] / "model.safetensors")
    expected = dict(tensors)
    torch.manual_seed(0)
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        height, width = tensors[key].shape
        rows, columns = block or (height, width)
        # Transformers takes whole blocks only.
        padded = torch.nn.functional.pad(100 * tensors[key], (0, -width % columns, 0, -height % rows))
        grid = (padded.shape[0] // rows, padded.shape[1] // columns) if block else ()
        weights, scales = padded.to(torch.float8_e4m3fn), (1 + torch.rand(grid)) / 150
        plain = Fp8Dequantize(None).convert({"weight": weights, "weight_scale_inv": scales})["weight"]
        expected[key] = plain[:height, :width]
        tensors |= {key: weights[:height, :width].contiguous(), f"{key}_scale_inv": scales}
        tensors[key.replace("weight", "activation_scale")] = torch.ones(())
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    method = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": block}
    edit_json(folder / "config.json", quantization_config=method)

    assert "quantization_config" not in export(load_pretrained(folder, dtype="float32"), tmp_path / "out")
    found = safetensors.torch.load_file(tmp_path / "out/model.safetensors")
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[key], expected[key]) for key in found)
    if block:
        edit_json(folder / "config.json", quantization_config=method | {"weight_block_size": [4, 4]})
        with pytest.raises(UserError, match="F8_E4M3"):
            load_pretrained(folder)
