"""Generation, chat and scoring with a model whose first layer keeps only its window."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxlm.evaluate import prefix_cache
from jaxlm.generate import Chat, Drafter, GenerationConfig, generate, remember
from jaxlm.hub import load_pretrained
from jaxlm.model import LanguageModel, ModelConfig, forward, init_params
from jaxlm.model.cache import cache_bytes
from jaxlm.tokenizers import save_for_transformers

pytestmark = pytest.mark.slow

CONFIG = ModelConfig(
    vocab_size=272,
    context=512,
    layers=2,
    width=16,
    window=8,
    window_layers=[0],
    init_std=0.4,
    tied_head=False,
)
TEXT = np.random.default_rng(0).integers(256, size=512).tolist()

run = jax.jit(forward, static_argnums=0)


@pytest.fixture(scope="module")
def model(tokenizer):
    return LanguageModel(CONFIG, init_params(CONFIG, jax.random.key(0)), tokenizer)


def uncached(model, text, given):
    """The log-probabilities of the tokens after the first `given`."""
    logits, _ = run(model.config, model.params, np.pad(text, (0, 512 - len(text)))[None])
    return np.asarray(jax.nn.log_softmax(logits[0]))[np.arange(given, len(text)) - 1, text[given:]]


def checked(model, prompts, **settings):
    generation = generate(model, prompts, **{"max_new_tokens": 20} | settings)
    for prompt, reply in zip(prompts, generation.completions, strict=True):
        np.testing.assert_allclose(
            reply.log_probs, uncached(model, [*prompt, *reply.ids], len(prompt)), atol=1e-4
        )
    return generation


def test_a_ragged_batch_is_right_through_chunks_and_a_resize_in_less_memory(model):
    cache = checked(model, [TEXT[:100], TEXT[:3]], max_new_tokens=300, temperature=1).prefix.cache
    assert [layer.keys.shape[2] for layer in cache.layers] == [8 + 64, 512]
    assert cache.nbytes == 2 * cache_bytes(CONFIG, 512, rewind=64)


@pytest.mark.parametrize("source", ["ngrams", "model"])
def test_the_most_drafts_can_be_rejected_whatever_the_rewind(model, source):
    small = replace(
        model, params=model.params | {"head": model.params["head"] + 0.1 * model.params["embedding"]}
    )
    drafter, prompt = Drafter(small if source == "model" else None, 64), [7, 8, 9] * 50
    (expected,) = generate(model, prompt, max_new_tokens=100).completions
    (found,) = checked(model, [prompt], max_new_tokens=100, drafter=drafter, rewind=0).completions
    assert found.ids == expected.ids and found.forward_passes < 100


def test_a_prefix_is_reused_as_far_back_as_it_has_kept_and_else_computed_again(model):
    def reused(prefix, *counts):
        prompts = [[*TEXT[:count], 271] for count in counts]
        return [reply.reused_tokens for reply in checked(model, prompts, prefix=prefix).completions]

    prefix = remember(model, TEXT[:300])
    assert reused(prefix, 300, 235) == [300, 0]
    assert reused(prefix.rewind(236), 300, 236) == [236, 236]
    assert reused(prefix.rewind(235), 300, 235) == [0, 0]
    assert reused(remember(model, TEXT[:300], rewind=300), 300, 100) == [300, 100]


def test_a_chat_reuses_every_turn_although_replies_are_spelled_again(model):
    """Random bytes are no UTF-8, so the next turn reads a reply as other tokens from near its start."""
    long = replace(model, config=CONFIG.model_copy(update={"context": 2048}))
    chat = Chat(long, GenerationConfig(max_new_tokens=80, temperature=1, end_ids=())).send("Hello " * 90)
    for number in range(4):
        before, chat = chat, chat.send(f"Turn {number}")
        assert chat.turns[-1].reused_tokens >= before.turns[-1].prompt_tokens
        assert chat.turns[-1].ids == before.without_cache().send(f"Turn {number}").turns[-1].ids
    assert chat.turns[-1].cache_bytes == cache_bytes(long.config, 2048, rewind=64 + 80)
    edited = chat.edit(2, "Other").turns[-1]
    assert (edited.reused_tokens, edited.ids) == (0, chat.without_cache().edit(2, "Other").turns[-1].ids)


def test_scoring_keeps_only_the_end_of_the_shared_stem(model):
    texts = [(*TEXT[:300], *TEXT[start : start + 90], last) for start in range(20) for last in (1, 2)]
    requests = sorted(prefix_cache.Request(text, 380) for text in texts)
    plan = prefix_cache.schedule(CONFIG, requests)
    assert (plan.capacity, plan.rewind) == (512, 256)
    scores = {key: each for step in prefix_cache.score_shared(model, plan) for key, each in step.items()}
    for request in requests:
        assert scores[request].log_prob == pytest.approx(
            uncached(model, list(request.ids), 380).sum(), abs=1e-3
        )


def test_gemma_3_gives_the_log_probabilities_of_transformers(transformers, tokenizer, tmp_path):
    import torch

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    layers = {"num_hidden_layers": 2, "sliding_window": 5, "sliding_window_pattern": 2, "head_dim": 16}
    ids = {"vocab_size": 258, "bos_token_id": 256, "eos_token_id": 257, "pad_token_id": None}
    theirs = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model("gemma3_text", **sizes, **layers, **ids),
        attn_implementation="eager",
    )
    torch.manual_seed(0)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    theirs.save_pretrained(tmp_path)
    save_for_transformers(tokenizer, tmp_path)
    ours = load_pretrained(tmp_path, dtype="float32")
    generation = generate(ours, TEXT[:150], max_new_tokens=100, temperature=1, end_ids=())
    (reply,) = generation.completions
    with torch.no_grad():
        expected = theirs(torch.tensor([[*TEXT[:150], *reply.ids]])).logits[0].log_softmax(-1).numpy()
    np.testing.assert_allclose(reply.log_probs, expected[149 + np.arange(100), reply.ids], atol=1e-4)
    assert generation.prefix.cache.layers[0].keys.shape[2] == 5 + 64
