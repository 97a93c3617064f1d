"""cuDNN needs a GPU even to lower, so a plain loop that obeys its documented arguments stands in."""

import inspect
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as private

from jaxlm.generate import compiled, generate
from jaxlm.kernels import attention, documents, fused_attention, rules
from jaxlm.kernels.check import AttentionShape, kernel_error
from jaxlm.model import LanguageModel, ModelConfig, for_batch, hidden_states, init_params, parameter_shapes
from jaxlm.tokenizers import load_tokenizer

SHAPE = AttentionShape(4, 2, 8, jnp.dtype("float32"))
XLA_ATTENTION, REAL_CALL = jax.nn.dot_product_attention, private.dot_product_attention


def stand_in(query, key, value, **options):
    """The private call. Offsets go through JAX's own conversion, so its mistakes show too."""
    inspect.signature(REAL_CALL).bind(query, key, value, **options)
    is_time_first, scale = options["qkv_layout"] == "BTNH", options["scale"]
    if not is_time_first:
        query, key, value = (array.swapaxes(1, 2) for array in (query, key, value))
    lengths = options["q_seqlen"], options["kv_seqlen"]
    assert all(each.dtype == jnp.int32 for each in lengths)
    if "q_offsets" not in options:
        assert options["mask_type"] == private.MaskType.PADDING
        named = dict(zip(("query_seq_lengths", "key_value_seq_lengths"), lengths, strict=True))
        return XLA_ATTENTION(query, key, value, mask=options["mask"], scale=scale, **named).swapaxes(1, 2)

    assert is_time_first and options["mask_type"] == private.MaskType.PADDING_CAUSAL
    fixed = private._fix_seqlen_offsets(*lengths, options["q_offsets"], options["kv_offsets"], query, key)
    count = fixed[0].size
    lengths, _, query_starts, key_starts = (each.ravel()[:count, None, None] for each in fixed)
    flat = [array.reshape(1, -1, *array.shape[2:]) for array in (query, key, value)]
    index = jnp.arange(flat[0].shape[1])
    rows = index[:, None] - query_starts // np.prod(query.shape[2:])  # offsets count elements
    columns = index - key_starts // np.prod(key.shape[2:])
    window = options["sliding_window_length"] or len(index)
    allowed = ((rows < lengths) & (columns >= 0) & (columns <= rows) & (rows - columns < window)).any(axis=0)
    return XLA_ATTENTION(*flat, mask=allowed[None, None], scale=scale).reshape(query.shape)


@pytest.fixture
def without_a_gpu(monkeypatch):
    monkeypatch.setattr(private, "dot_product_attention", stand_in)
    monkeypatch.setattr(
        jax.nn,
        "dot_product_attention",
        lambda *arrays, implementation, **rest: XLA_ATTENTION(*arrays, **rest),
    )


def test_offsets_lengths_and_starts_equal_a_plain_loop():
    random, most = np.random.default_rng(0), 12
    rows = np.cumsum(random.random((200, 12)) < random.random((200, 1)), axis=1) + 1
    rows = np.where(np.arange(12) < random.integers(13, size=(200, 1)), rows, 0)
    rows[::5] = rows[::5, ::-1]
    offsets, lengths = jax.device_get(jax.jit(documents.offsets_and_lengths, static_argnums=1)(rows, most))
    starts = np.asarray(jax.jit(documents.document_starts)(rows))
    for index, row in enumerate(rows):
        sizes = [len(list(run)) for _, run in itertools.groupby(row)]
        begins = [sum(sizes[:number]) for number in range(len(sizes))]
        assert lengths[index].tolist() == sizes + [-1] * (most - len(sizes))
        assert offsets[index].tolist() == begins + [-1] * (most + 1 - len(sizes))
        assert starts[index].tolist() == np.repeat(begins, sizes).tolist()
    contiguous = jax.jit(documents.are_contiguous)
    cases = [1, 1, 2, 0], [0, 2, 0, 1], [1, 2, 1, 1], [1, 0, 1, 0]
    assert contiguous(np.array(cases)).tolist() == [True, True, False, False]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cudnn", "cudnn_causal", "cudnn_packed", "cudnn_cached"])
def test_cudnn_is_handed_arguments_that_mean_the_plain_result(without_a_gpu, name):
    assert kernel_error(name, SHAPE._replace(window=9), 40) < 1e-5


@pytest.mark.slow
def test_splash_reads_a_prompt_from_the_cache_as_plain_attention_does(monkeypatch):
    rows = []
    real = fused_attention.FUSED["splash"]
    monkeypatch.setitem(fused_attention.FUSED, "splash", lambda *given: rows.append(given) or real(*given))
    assert kernel_error("splash_cached", SHAPE._replace(window=9, soft_cap=2.0), 40) < 1e-5
    assert len(rows) == 1  # the prompt, and neither the token nor the drafts


@pytest.mark.parametrize(
    ("kernel", "row", "needs_matrix"),
    [
        ("cudnn_causal", [1] * 9 + [0] * 3, False),
        ("cudnn_causal", [1] * 9 + [2] * 3, True),
        ("cudnn_causal", [0] * 9 + [1] * 3, True),
        ("cudnn_packed", [1, 2, 3, 4, 5, 6, 7, 7, 7, 0, 0, 0], False),
        ("cudnn_packed", [1, 2, 3, 4, 5, 6, 7, 8, 8, 0, 0, 0], True),
        ("cudnn_packed", [1, 2, 3, 4, 5, 6, 7, 8, 8, 8, 8, 8], True),  # padding to a tile is a ninth
        ("cudnn_packed", [1] * 4 + [2] * 4 + [1] * 4, True),
    ],
)
def test_the_host_takes_the_matrix_only_where_nothing_else_can_say_the_same(kernel, row, needs_matrix):
    config = ModelConfig(kernel=kernel)
    assert for_batch(config, np.array([[1] * 12, row])).kernel == ("cudnn" if needs_matrix else kernel)
    assert for_batch(config, None).kernel == "cudnn"


def test_a_sequence_that_the_kernel_cannot_read_gives_nan_with_no_branch(without_a_gpu):
    config = ModelConfig(vocab_size=16, layers=1, width=8, heads=1, kernel="cudnn_packed")
    params = jax.tree.map(lambda leaf: jnp.ones(leaf.shape), parameter_shapes(config))
    rows = np.array([[1] * 12, range(1, 13)])
    run = jax.jit(lambda rows: hidden_states(config, params, rows, segment_ids=rows)[0])
    assert np.isfinite(run(rows)).all(axis=(1, 2)).tolist() == [True, False]
    assert "stablehlo.case" not in run.lower(rows).as_text()


@pytest.mark.slow
def test_tokamax_is_handed_ranges_that_mean_the_plain_result():
    pytest.importorskip("tokamax")
    assert kernel_error("tokamax", SHAPE._replace(window=9, soft_cap=2.0), 40) < 1e-5


@pytest.mark.slow
def test_the_engine_decodes_with_the_cache_kernel_once_it_has_passed(without_a_gpu, monkeypatch, tmp_path):
    config = ModelConfig(vocab_size=272, layers=1, width=32, heads=4, kv_heads=2, init_std=0.3)
    model = LanguageModel(config, init_params(config, jax.random.key(0)), load_tokenizer("bytes"))
    (expected,) = generate(model, [1, 2, 3], max_new_tokens=9).completions
    monkeypatch.setitem(rules.FOR_CACHE, "cpu", "cudnn_cached")
    monkeypatch.setattr(attention, "SMALL_CACHE", 0)
    monkeypatch.setattr(compiled, "_compiled", compiled._compile)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert compiled.compiled_for(model, 1).config.kernel == "cudnn_cached"
    (found,) = generate(model, [1, 2, 3], max_new_tokens=9).completions
    assert found.ids == expected.ids
    np.testing.assert_allclose(found.log_probs, expected.log_probs, atol=1e-5)
