"""What XLA makes of our programs for an H100. `scripts/compile_for_h100.py` says how to get its compiler."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "scripts/compile_for_h100.py"


def compiled(*arguments):
    plugin = os.environ.get("JAXLM_CUDA_PLUGIN") or pytest.skip(
        "needs JAX's CUDA plugin in $JAXLM_CUDA_PLUGIN"
    )
    command = [sys.executable, SCRIPT, plugin, *map(str, arguments)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def test_random_weights_take_one_generator_for_each_shape():
    found = compiled("init", "--layers", 16)
    assert found["kernels_a_step"] - found["slices"] < 30


def test_a_training_step_has_no_conditional_and_joins_no_kernels():
    found = compiled("train", "--layers", 1, "--rows", 8, "--default-options")
    assert (found["conditionals"], found["joined_kernels"]) == (0, 0)
    assert found["exponentials_of_logits"] == 1


@pytest.mark.parametrize(("layers", "rows"), [(16, 1), (2, 4)])
def test_a_decode_step_is_few_kernels_and_fuses_no_product_into_a_cache_write(layers, rows):
    found = compiled("decode", "--layers", layers, "--rows", rows)
    assert (found["cache_writes"], found["products_in_cache_writes"]) == (2 * layers, 0)
    assert (found["conditionals"], found["joined_kernels"]) == (0, 0)
    assert found["kernels_a_step"] < 292
