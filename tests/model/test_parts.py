import functools
import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from jaxlm.data import shift
from jaxlm.errors import UserError
from jaxlm.model import (
    Block,
    KVCache,
    ModelConfig,
    can_rewind,
    check_parts,
    cross_entropy,
    flops_per_token,
    forward,
    hidden_states,
    inherit_params,
    init_params,
    loss_and_metrics,
    new_parameters,
    parameter_shapes,
    token_losses,
)
from jaxlm.model.cache import cache_bytes_per_token
from jaxlm.model.sharding import MeshConfig, cache_shardings, imagined_mesh, parameter_shardings
from jaxlm.train import gradients

pytestmark = pytest.mark.usefixtures("own_parts")

EXPERIMENTS = Path(__file__).parents[2] / "experiments"
TOKENS = np.arange(1, 7)[None]
BATCH = shift(
    np.arange(24).reshape(4, 6) % 16, np.array([[1] * 6, [1, 1, 2, 2, 2, 0], [1, 1, 1, 0, 0, 0], [0] * 6])
)
run = jax.jit(forward, static_argnums=0)


def model(layers=2, **parts):
    named = {role: {"code": part} if isinstance(part, str) else part for role, part in parts.items()}
    return ModelConfig.parse({"vocab_size": 16, "context": 16, "layers": layers, "width": 16, "parts": named})


def penalised(layers=None, **options):
    return model(mlp={"code": "own_parts:Penalised", "layers": layers, "options": options})


def test_options_have_one_spelling_and_survive_storing():
    checked = check_parts(penalised(weight=2, kind="token", sizes=[1, 2]))
    assert checked.parts.mlp.options == {"weight": 2.0, "sizes": [1, 2]}
    stored = ModelConfig.parse(json.loads(checked.model_dump_json()))
    assert (stored, hash(stored)) == (checked, hash(checked))
    assert check_parts(penalised(weight=0.5)) == penalised() != checked


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: penalised(wieght=1), "Did you mean weight"),
        (lambda: penalised(weight="heavy"), "parts.mlp.options.*weight = 'heavy'"),
        (lambda: penalised(layers=[2]), "between 0 and 1"),
        (lambda: penalised(layers="5:"), "selects none"),
        (lambda: ModelConfig.parse({"experts": 4, "expert_layers": "4:"}), "selects none"),
        (lambda: penalised(layers="odd"), "a slice"),
        (lambda: model(block={"code": "own_parts:Counted", "options": {"a": 1}}), "has no options"),
        (lambda: model(mlp="own_parts:TRACED"), "not a Flax module"),
        (lambda: ModelConfig.parse({"mlp": "mine:MLP"}), "model.parts.mlp.code"),
        (lambda: ModelConfig.parse({"block": "a:B", "parts": {"block": {"code": "a:B"}}}), "only one"),
    ],
)
def test_a_mistake_in_naming_a_part_is_one_line(make, message):
    with pytest.raises(UserError, match=message):
        check_parts(make())


def test_reading_a_config_imports_nothing_and_lists_all_code():
    config = ModelConfig.parse({"attention": "absent:A", "parts": {"norm": {"code": "absent:N"}}})
    assert config.user_code == ("absent:A", "absent:N")


def test_an_error_in_a_part_keeps_its_traceback():
    with pytest.raises(KeyError) as caught:
        parameter_shapes(model(mlp="own_parts:Broken"))
    assert caught.traceback[-1].path.name == "own_parts.py"


@pytest.mark.parametrize(("layers", "expected"), [(None, [0, 1]), ("1::2", [1]), ([-2], [0]), (1, [1])])
def test_a_part_stands_in_the_layers_named(layers, expected):
    shapes = parameter_shapes(penalised(layers))
    assert [n for n in range(2) if "mix" in shapes[f"layer_{n}"]["mlp"]] == expected


def test_a_part_knows_its_layer_and_depth_stops_early():
    config, params = model(4, block="own_parts:AddsIndex"), {"embedding": jax.numpy.zeros((16, 16))}
    assert [hidden_states(config, params, TOKENS, depth=k)[0].max() for k in (0, 2, 3, 4)] == [0, 1, 3, 6]


def test_a_users_block_is_traced_once_for_all_layers_as_ours_is(own_parts):
    config = model(3, block="own_parts:Counted")
    shapes, cache = parameter_shapes(config), KVCache.empty(config, 1, 8)
    own_parts.TRACED.clear()
    ours, theirs = (run.lower(each, shapes, TOKENS, cache=cache).as_text() for each in (model(3), config))
    assert len(own_parts.TRACED) == 1
    assert ours == theirs


def test_a_class_that_is_defined_again_is_not_run_from_an_old_trace(own_parts, monkeypatch):
    config = model(1, block="own_parts:Edited")
    for size in 1, 2:

        class Edited(Block):
            def setup(self, size=size):
                self.shift = self.param("shift", lambda key: np.ones(size, "f")).sum() * size

            def __call__(self, x, positions, mask, cache):
                return 0 * x + self.shift, cache

        monkeypatch.setattr(own_parts, "Edited", Edited, raising=False)
        params = init_params(config, jax.random.key(0))
        assert hidden_states(config, params, TOKENS, depth=1)[0].max() == size**2


@pytest.mark.parametrize(
    "parts",
    [
        {"block": "own_parts:Bare", "mlp": "own_parts:Penalised"},
        {"attention": "latent_attention:LatentAttention", "positions": "own_parts:Alibi"},
    ],
)
def test_a_part_that_nothing_calls_is_refused(parts):
    with pytest.raises(UserError, match="Nothing calls own_parts"):
        parameter_shapes(model(1, **parts))


def test_a_subclass_of_ours_changes_nothing_by_itself():
    usual = ModelConfig.parse(model().model_dump() | {"rope_layers": [0], "experts": 4})
    parts = model(positions="own_parts:SameRotary", mlp="own_parts:SameExperts").parts
    configs = usual, usual.model_copy(update={"parts": parts})
    ours, theirs = (run.lower(each, parameter_shapes(each), TOKENS).as_text() for each in configs)
    assert ours == theirs
    assert flops_per_token(configs[0], 16) == flops_per_token(configs[1], 16)


def test_a_caches_growth_is_that_of_its_own_shape():
    sizes = [cache_bytes_per_token(model(**parts)) for parts in ({}, CACHES["latent"], CACHES["recurrent"])]
    assert sizes == [2 * 2 * 16 * 4, 2 * (4 + 8) * 4, 0]


def test_any_flax_module_can_be_a_block_with_the_usual_cache():
    config = model(1, block="own_parts:Bare")
    _, cache = run.eval_shape(config, parameter_shapes(config), TOKENS, cache=KVCache.empty(config, 1, 8))
    assert cache.layers[0].keys.shape == (1, 4, 8, 4)


def test_a_norm_is_the_final_one_too_unless_it_names_layers():
    assert "final_norm" not in parameter_shapes(model(norm="own_parts:Tanh"))
    shapes = parameter_shapes(model(norm={"code": "own_parts:Tanh", "layers": [0]}))
    assert "final_norm" in shapes and "mlp_norm" in shapes["layer_1"] and "mlp_norm" not in shapes["layer_0"]


def test_terms_join_the_training_loss_alone(random_params):
    config = penalised()
    params, key = random_params(config), jax.random.key(0)

    @jax.jit
    def measure():
        arguments = config, params, BATCH
        return loss_and_metrics(*arguments, key), cross_entropy(*arguments)[0], token_losses(*arguments).sum()

    (total, count, metrics), validation, plain = measure()
    assert metrics["mix"] > 1
    np.testing.assert_allclose(
        [validation, metrics["cross_entropy"], total - metrics["mix"]], plain, rtol=1e-5
    )
    assert metrics["layer"] / count == 0.5


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["token", "row"])
def test_micro_batches_and_remat_change_no_term_and_no_gradient(kind, random_params):
    config = penalised([1], kind=kind)

    def measure(config, parts):
        loss = functools.partial(loss_and_metrics, config)
        return jax.jit(lambda params: gradients(loss, params, BATCH, jax.random.key(0), parts))(
            random_params(config)
        )

    whole, split = measure(config, 1), measure(config.model_copy(update={"remat": True}), 2)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4), split, whole)


def test_a_part_says_how_it_is_sharded():
    config, mesh = penalised([1]), imagined_mesh(MeshConfig(fsdp=2, tensor=2))
    placed = parameter_shardings(mesh, {"mu": parameter_shapes(config)}, config)["mu"]["layer_1"]["mlp"]
    assert placed["mix"].spec == PartitionSpec("tensor", "fsdp")
    assert placed["up"]["kernel"].spec == PartitionSpec("fsdp", "tensor")


def test_flops_count_a_parts_matrices_unless_it_knows_better():
    usual = flops_per_token(model(), 16)
    assert flops_per_token(model(block="own_parts:Counted"), 16) == usual
    assert flops_per_token(penalised([1]), 16) == usual + 6 * 16 * 16
    few, many = (
        flops_per_token(model(1, mlp={"code": "shared_experts:SharedExperts", "options": {"experts": n}}), 16)
        for n in (2, 10)
    )
    assert many - few == 6 * 16 * 8  # the router alone grows


@pytest.mark.slow
def test_a_bases_weights_are_kept_and_new_ones_are_drawn(random_params):
    base, config, key = random_params(model()), penalised([1]), jax.random.key(3)
    assert new_parameters(config, base) == ["layer_1/mlp/mix"]
    params = inherit_params(config, base, key)
    np.testing.assert_array_equal(
        params["layer_1"]["mlp"].pop("mix"), init_params(config, key)["layer_1"]["mlp"]["mix"]
    )
    jax.tree.map(np.testing.assert_array_equal, params, base)


CACHES = {
    "latent": {"attention": {"code": "latent_attention:LatentAttention", "options": {"rank": 4}}},
    "recurrent": {"attention": "own_parts:Recurrent"},
    "hybrid with ALiBi": {
        "attention": {"code": "own_parts:Recurrent", "layers": [0]},
        "positions": "own_parts:Alibi",
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", CACHES)
def test_a_cache_of_another_shape_gives_the_logits_of_no_cache(kind, random_params):
    config = model(**CACHES[kind])
    params = random_params(config)
    first, cache = run(
        config, params, TOKENS[:, :4], None, np.array([[1, 1, 1, 0]]), KVCache.empty(config, 1, 3)
    )
    cache = cache.fork(np.array([0, 0])).resize(8).rewind(3)
    second, _ = run(config, params, TOKENS[[0, 0], 3:], cache=cache)
    found = np.concatenate([first[0, :3], second[1]])
    np.testing.assert_allclose(found, run(config, params, TOKENS)[0][0], atol=2e-5)
    assert cache.rewindable == can_rewind(config) == (kind == "latent")


def test_a_recurrent_state_is_never_cut_back_silently():
    config = model(**CACHES["hybrid with ALiBi"])
    cache = KVCache.empty(config, 2, 8).replace(lengths=np.array([2, 5]))
    with pytest.raises(UserError, match="cannot be rewound"):
        cache.rewind(3)
    assert jax.jit(lambda cache: cache.rewind(3).overflowed(16))(cache).tolist() == [False, True]
    state, slots = cache_shardings(imagined_mesh(MeshConfig(data=2, tensor=2)), cache).layers
    assert (len(state.spec), slots.keys.spec[1]) == (1, "tensor")


def test_a_bias_of_positions_reaches_the_scores():
    from jaxlm.model import Mask, attention_weights

    mask, zeros = Mask(np.ones((1, 3), int)), np.zeros((1, 1, 3, 2), "f")
    weights = attention_weights(zeros, zeros, mask.replace(bias=-np.log(2) * mask.distances(3)[:, None]))
    np.testing.assert_allclose(
        weights[0, 0], [[1, 0, 0], [1 / 3, 2 / 3, 0], [1 / 7, 2 / 7, 4 / 7]], atol=1e-6
    )


SHORT = [
    "train.steps=4",
    "train.log_every=2",
    "train.batch_size=4",
    "model.layers=2",
    "model.width=32",
    "tokenizer.vocab_size=300",
]


@pytest.mark.slow
def test_the_example_of_experts_sweeps_and_logs_its_balancing_loss(tmp_path):
    import jaxlm

    overrides = [*SHORT, "train.micro_batch_size=2", "sweep.model.parts.mlp.options.experts=[2,3]"]
    runs = jaxlm.run_sweep(EXPERIMENTS / "mixture_of_experts/config.toml", tmp_path, overrides)["runs"]
    assert runs[1]["parameters"] - runs[0]["parameters"] == 32 * (1 + 3 * 96)
    for each in runs:
        lines = map(json.loads, (Path(each["run_dir"]) / "metrics.jsonl").read_text().splitlines())
        line = next(line for line in lines if "loss" in line)
        assert line["balancing_loss"] == pytest.approx(0.01, rel=0.2)
        assert line["loss"] == pytest.approx(line["cross_entropy"] + line["balancing_loss"], rel=1e-5)
        assert 1 / 3 <= line["largest_load/layer_1"] <= 1


@pytest.mark.slow
def test_the_example_of_latent_attention_decodes_alike_with_a_smaller_cache(tmp_path):
    command = [sys.executable, EXPERIMENTS / "latent_attention/run.py", *SHORT]
    result = json.loads(subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout)
    assert result["same_tokens"]
    assert result["cache_bytes_per_token"] == {"latent": 2 * 40 * 4, "usual": 2 * 64 * 4}
