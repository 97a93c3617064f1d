import functools
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

from jaxlm.data import pack
from jaxlm.errors import UserError
from jaxlm.kernels import attention, check, fused_attention, rules
from jaxlm.model import (
    Mask,
    ModelConfig,
    choose_kernel,
    cross_entropy,
    init_params,
    parameter_shapes,
)
from jaxlm.model.kernel_choice import attention_shapes
from jaxlm.model.sharding import parameter_shardings, sharding

GROUPED = ModelConfig(vocab_size=32, layers=1, width=32, heads=4, kv_heads=2, init_std=0.3)
WINDOWED = GROUPED.model_copy(update={"window": 9})


@pytest.fixture(autouse=True)
def no_remembered_checks(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def kernel_error(name, config, length):
    return check.kernel_error(name, *attention_shapes(config), length)


def assert_close(found, expected):
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4), found, expected)


def with_gradients(attend, *arguments):
    def run(queries, keys, values, mask):
        output, backward = jax.vjp(lambda *arrays: attend(*arrays, mask), queries, keys, values)
        return output, backward(queries)

    return jax.jit(run)(*arguments)


def textbook(queries, keys, values, mask):
    keys, values = (array.repeat(queries.shape[1] // array.shape[1], axis=1) for array in (keys, values))
    scores = queries @ keys.swapaxes(2, 3) / np.sqrt(queries.shape[3])
    scores += 0 if mask.bias is None else mask.bias
    return jax.nn.softmax(scores, where=mask.dense(keys.shape[2])[:, None]) @ values


def inputs(length, **mask):
    random = np.random.default_rng(0)
    arrays = [random.normal(size=(2, heads, length, 8)).astype(np.float32) for heads in (4, 2, 2)]
    return *arrays, Mask(np.sort(random.integers(3, size=(2, length)))[:, ::-1], **mask)


@pytest.mark.parametrize("mask", [{}, {"window": 5}, {"slots": np.arange(22).reshape(2, 11) // 2}])
def test_long_rows_read_in_blocks_equal_the_textbook(monkeypatch, mask):
    monkeypatch.setattr(attention, "QUERIES_AT_ONCE", 4)
    arguments = inputs(11, **mask)
    assert_close(with_gradients(attention.plain_attention, *arguments), with_gradients(textbook, *arguments))


@pytest.mark.parametrize("window", [None, 5])
def test_rows_read_in_stairs_equal_the_textbook(monkeypatch, window):
    monkeypatch.setattr(attention, "SHORTEST_STAIR", 2)
    arguments = inputs(11, window=window, bias=np.random.default_rng(1).normal(size=(1, 4, 11, 11)))
    assert_close(with_gradients(attention.plain_attention, *arguments), with_gradients(textbook, *arguments))


def test_a_long_row_never_holds_its_whole_matrix_of_weights():
    compiled = jax.jit(attention.plain_attention).lower(*inputs(8192)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < (2 * 4 * 8192**2 * 4) / 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "length", "bound"),
    [({}, 300, 1e-5), ({"window": 70, "kv_heads": 1}, 384, 1e-5), ({"dtype": "bfloat16"}, 128, 0.03)],
)
def test_splash_matches_plain_in_outputs_and_gradients_on_packed_rows(changes, length, bound):
    assert kernel_error("splash", GROUPED.model_copy(update=changes), length) < bound


FAULTS = {
    "mixes documents": lambda q, k, v, mask: textbook(
        q, k, v, Mask(mask.segment_ids * 0, window=mask.window)
    ),
    "widens the window": lambda q, k, v, mask: textbook(q, k, v, mask.replace(window=mask.window + 1)),
    "pairs the wrong heads": lambda q, k, v, mask: textbook(q, k[:, ::-1], v[:, ::-1], mask),
    "loses a gradient": lambda q, k, v, mask: textbook(q, jax.lax.stop_gradient(k), v, mask),
    "gives NaN": lambda q, k, v, mask: q * np.nan,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_asked_for_by_name_is_refused(monkeypatch, fault):
    monkeypatch.setitem(fused_attention.FUSED, "cudnn", FAULTS[fault])
    with pytest.raises(UserError, match=r"cudnn attention kernel differs.*Set model\.kernel"):
        choose_kernel(WINDOWED.model_copy(update={"kernel": "cudnn"}), 40)


def test_auto_takes_a_kernel_only_if_it_matches_on_every_host(monkeypatch, capsys):
    assert choose_kernel(WINDOWED, 40) == "plain"
    monkeypatch.setitem(rules.ON_BACK_END, "cpu", ["splash"])
    monkeypatch.setitem(fused_attention.FUSED, "splash", lambda *_: {}["a driver's refusal"])
    assert choose_kernel(WINDOWED, 40) == "plain"
    assert "does not run here" in capsys.readouterr().err

    monkeypatch.setitem(fused_attention.FUSED, "splash", textbook)
    assert choose_kernel(WINDOWED, 40) == "splash"
    monkeypatch.setattr(check.multihost_utils, "process_allgather", lambda mine: np.array([mine, True]))
    assert choose_kernel(WINDOWED, 40) == "plain"
    assert "on another host" in capsys.readouterr().err


def test_a_check_is_made_once_for_a_device_its_libraries_and_a_shape(monkeypatch, tmp_path):
    checked, config = [], GROUPED.model_copy(update={"kernel": "cudnn"})
    monkeypatch.setattr(check, "kernel_error", lambda *arguments: checked.append(arguments) or 0.0)

    def checks(config, length=40):
        checked.clear()
        assert choose_kernel(config, length) == "cudnn"
        return len(checked)

    assert [checks(config), checks(config), checks(config, 41)] == [1, 0, 1]
    assert checks(config.model_copy(update={"window": 9})) == 1
    monkeypatch.setattr(check, "_environment", lambda: "another driver")
    assert [checks(config), checks(config)] == [1, 0]
    for file in (tmp_path / "jaxlm/kernels").iterdir():
        file.write_text("")
    assert checks(config) == 1


@pytest.mark.parametrize(
    ("changes", "length", "per_batch", "expected"),
    [
        ({}, 1024, True, "cudnn_packed"),
        ({}, 1024, False, "cudnn"),
        ({"kernel": "cudnn_packed"}, 1024, False, "cudnn"),
        ({"layer_loop": "scan"}, 1024, True, "cudnn"),
        ({"layer_loop": "scan"}, 256, True, "plain"),
        ({"dtype": "float32"}, 1024, True, "plain"),
        ({"attention_soft_cap": 50.0}, 1024, True, "plain"),
    ],
)
def test_a_gpu_takes_its_kernel_by_rule(monkeypatch, changes, length, per_batch, expected):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(check, "kernel_error", lambda name, *_: float(name == "tokamax"))
    assert choose_kernel(GROUPED.model_copy(update=changes), length, per_batch=per_batch) == expected


@pytest.mark.slow
def test_remat_gives_the_same_gradients_with_dropout_and_keeps_less():
    config, batch = GROUPED.model_copy(update={"dropout": 0.2}), pack([[1, 2, 3, 4, 5], [6, 7, 8]], 64)
    params = init_params(config, jax.random.key(0))

    def differentiate(config):
        def run(params):
            _, backward = jax.vjp(
                lambda params: cross_entropy(config, params, batch, jax.random.key(1))[0], params
            )
            return backward(1.0), sum(kept.size for kept in jax.tree.leaves(backward))

        return jax.jit(run)(params)

    (plain, kept), (again, kept_again) = (
        differentiate(config),
        differentiate(config.model_copy(update={"remat": True})),
    )
    assert_close(again, plain)
    assert kept_again < kept / 3


@pytest.mark.slow
def test_remat_lowers_the_memory_that_xla_plans():
    batch = pack([np.arange(129) % 31] * 8, 128)

    def planned(remat):
        config = ModelConfig(vocab_size=32, layers=4, width=16, heads=2, remat=remat)
        gradient = jax.jit(jax.grad(lambda params: cross_entropy(config, params, batch)[0]))
        return gradient.lower(parameter_shapes(config)).compile().memory_analysis().temp_size_in_bytes

    assert planned(True) < planned(False) / 2


@pytest.mark.slow
def test_fused_attention_and_the_chunked_loss_are_right_on_a_mesh():
    subprocess.run([sys.executable, __file__], env=os.environ | {"JAX_NUM_CPU_DEVICES": "8"}, check=True)


def compare_on_eight_devices():
    mesh = jax.make_mesh((2, 2, 2), ("data", "fsdp", "tensor"), axis_types=(AxisType.Auto,) * 3)
    config = GROUPED.model_copy(update={"kv_heads": 1})
    batch = pack([np.arange(length) % 31 for length in (20, 19, 18, 17, 9, 8, 7, 2)], 26)
    params = init_params(config, jax.random.key(0))
    expected = jax.jit(jax.grad(lambda params: cross_entropy(config, params, batch)[0]))(params)
    fused = config.model_copy(update={"kernel": "splash"})
    placed = jax.device_put((params, batch), (parameter_shardings(mesh, params), sharding(mesh, "batch")))
    with jax.set_mesh(mesh):
        gradient = jax.grad(lambda params, batch: cross_entropy(fused, params, batch, logits_at_once=128)[0])
        assert_close(jax.jit(gradient)(*placed), expected)
        remat = config.model_copy(update={"remat": True})
        gradient = jax.grad(lambda params, batch: cross_entropy(remat, params, batch)[0])
        assert_close(jax.jit(gradient)(*placed), expected)

    def on_one_row_and_head(queries, keys, values, mask):
        assert queries.shape[:2] == keys.shape[:2] == (1, 1)
        return textbook(queries, keys, values, mask)

    fused_attention.FUSED["cudnn"], arguments = on_one_row_and_head, inputs(11, window=5)
    expected = with_gradients(textbook, *arguments)
    with jax.set_mesh(jax.make_mesh((2, 1, 4), mesh.axis_names, axis_types=mesh.axis_types)):
        assert_close(
            with_gradients(functools.partial(fused_attention.fused_attention, "cudnn"), *arguments), expected
        )


if __name__ == "__main__":
    compare_on_eight_devices()


def test_only_the_plain_kernel_holds_after_training():
    kept = [ModelConfig(kernel=name).for_inference().kernel for name in ("plain", "cudnn_packed", "auto")]
    assert kept == ["plain", "auto", "auto"]
