"""Weights that transformers saved in shards, in half precision or in FP8."""

import shutil

import jax
import pytest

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


@pytest.mark.parametrize("blocks", [(), (2, 4)])
def test_fp8_weights_load_as_transformers_dequantises_them(blocks, saved, edit_json, tmp_path):
    import safetensors.torch
    import torch
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    folder = shutil.copytree(saved("mistral3")[2], tmp_path / "model")
    tensors = safetensors.torch.load_file(saved("mistral3")[2] / "model.safetensors")
    expected = dict(tensors)
    torch.manual_seed(0)
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        weights, scales = (100 * tensors[key]).to(torch.float8_e4m3fn), (1 + torch.rand(blocks)) / 150
        expected[key] = Fp8Dequantize(None).convert({"weight": weights, "weight_scale_inv": scales})["weight"]
        tensors |= {key: weights, f"{key}_scale_inv": scales}
        tensors[key.replace("weight", "activation_scale")] = torch.ones(())
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    edit_json(
        folder / "config.json", quantization_config={"quant_method": "fp8", "activation_scheme": "static"}
    )

    assert "quantization_config" not in export(load_pretrained(folder, dtype="float32"), tmp_path / "out")
    found = safetensors.torch.load_file(tmp_path / "out/model.safetensors")
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[key], expected[key]) for key in found)
