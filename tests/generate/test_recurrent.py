"""A cache that cannot be cut back is reused whole or computed again, and gets no drafts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

from jaxlm.generate import Chat, Drafter, GenerationConfig, generate, remember
from jaxlm.model import Attention, LanguageModel, ModelConfig, forward, init_params

pytestmark = pytest.mark.slow


class RunningSum(Attention):
    @nn.compact
    def __call__(self, x, positions, mask, cache):
        total = jnp.cumsum(x * (mask.segment_ids != 0)[..., None], axis=1)
        total += 0 if cache is None else cache[:, None]
        return jnp.sin(total), None if cache is None else total[:, -1]

    @nn.nowrap
    def empty_cache(self, batch_size, capacity):
        return jnp.zeros((batch_size, self.config.width))


@pytest.fixture(scope="module")
def model(tokenizer):
    config = ModelConfig(vocab_size=272, layers=1, width=16, init_std=0.5, attention=f"{__name__}:RunningSum")
    return LanguageModel(config, init_params(config, jax.random.key(0)), tokenizer)


def reused(model, prompt, **settings):
    """Once the reply has proved to be that of a pass with no cache."""
    (reply,) = generate(model, prompt, max_new_tokens=4, **settings).completions
    text = np.pad([*prompt, *reply.ids], (0, 28 - len(prompt)))[None]
    logits = jax.jit(forward, static_argnums=0)(model.config, model.params, text)[0]
    expected = np.asarray(jax.nn.log_softmax(logits[0]))[len(prompt) - 1 + np.arange(4), reply.ids]
    np.testing.assert_allclose(reply.log_probs, expected, atol=1e-4)
    assert reply.forward_passes == 4
    return reply.reused_tokens


def test_a_state_is_reused_only_if_the_prompt_goes_on_from_all_that_it_has_read(model):
    prefix = remember(model, [1, 2, 3, 4])
    assert reused(model, [1, 2, 3, 4, 5], prefix=prefix) == 4
    assert reused(model, [1, 2, 3, 9, 5], prefix=prefix) == 0
    assert reused(model, [1, 2, 3, 4], prefix=prefix) == 0
    assert reused(model, [1, 2, 3, 4, 5], prefix=prefix.rewind(2)) == 0
    assert reused(model, [1, 2] * 8, drafter=Drafter()) == 0


def test_a_state_that_read_past_a_stop_string_is_computed_again(model, tokenizer):
    whole = generate(model, [1, 2, 3], max_new_tokens=9)
    ids = whole.completions[0].ids
    assert reused(model, [1, 2, 3, *ids, 5], prefix=whole.prefix) == 11
    stop = next(text for id in ids[:8] if id != ids[0] and (text := tokenizer.decode([id])).isascii())
    cut = generate(model, [1, 2, 3], max_new_tokens=9, stop=stop)
    assert reused(model, [1, 2, 3, *cut.completions[0].ids, 5], prefix=cut.prefix) == 0


def test_an_edited_chat_equals_a_new_one(model):
    start = Chat(model, GenerationConfig(max_new_tokens=3))
    (edited,) = start.send("Hi there").edit(1, "Hi you").turns
    assert (edited.ids, edited.reused_tokens) == (start.send("Hi you").turns[0].ids, 0)
