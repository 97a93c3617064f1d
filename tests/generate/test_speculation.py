"""Drafts may change how many passes a reply takes, and nothing else."""

import json
import re
from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxlm.errors import UserError
from jaxlm.generate import Drafter, GenerationConfig, Sampler, decode, first_token, generate
from jaxlm.generate.speculation import LONGEST_MATCH, NgramState, decode_with_ngrams, ngram_drafts
from jaxlm.kernels import decoding
from jaxlm.model import KVCache, forward
from jaxlm.tokenizers import load_tokenizer

PROMPTS = [[1, 2, 3, 4] * 4, [9, 8, 7] * 37]
SAMPLING = {"temperature": 0.7, "top_k": 3, "top_p": 0.9, "repetition_penalty": 1.3, "seed": 5}


@pytest.fixture(scope="module")
def model(model):
    """One layer, to compile sooner."""
    return replace(model, config=model.config.model_copy(update={"layers": 1}))


@pytest.fixture(scope="module")
def similar(model):
    """The same weights, disturbed, so that only some drafts stand. Its context and table are smaller."""
    random = np.random.default_rng(1)
    params = jax.tree.map(lambda leaf: leaf + random.normal(0, 0.02, leaf.shape).astype("f"), model.params)
    params |= {name: params[name][:264] for name in ("embedding", "head")}
    return replace(
        model, params=params, config=model.config.model_copy(update={"context": 128, "vocab_size": 264})
    )


def assert_same_replies(found, expected):
    for one, other in zip(found.completions, expected.completions, strict=True):
        assert (one.ids, one.text, one.finish_reason) == (other.ids, other.text, other.finish_reason)
        np.testing.assert_allclose(one.log_probs, other.log_probs, atol=1e-4)
    assert found.prefix.ids == expected.prefix.ids
    assert found.prefix.cache.lengths.tolist() == expected.prefix.cache.lengths.tolist()


def test_ngram_drafts_equal_a_plain_search():
    random = np.random.default_rng(0)
    text, lengths = random.integers(3, size=(60, 40)), random.integers(1, 41, size=60)
    drafts, matched = jax.jit(ngram_drafts, static_argnums=2)(text, lengths, 5)
    for row, length, found, size in zip(text.tolist(), lengths, drafts.tolist(), matched, strict=True):
        row = row[:length]
        longest, start = max(
            (n, start)
            for start in range(length)
            for n in range(min(start, LONGEST_MATCH) + 1)
            if row[start - n : start] == row[length - n :]
        )
        for offset in range(5):
            row.append(row[start + offset])
        assert (found, size) == (row[length:], longest)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["ngrams", "model"])
def test_drafts_change_no_token_greedy_or_seeded(model, similar, forms, source):
    drafter = Drafter(similar if source == "model" else None, 3)
    count = 48 if forms == "cpu" else 17  # past 17 the cache grows, and the small model's context ends
    for settings in {}, SAMPLING:
        expected = generate(model, PROMPTS, max_new_tokens=count, **settings)
        found = generate(model, PROMPTS, max_new_tokens=count, drafter=drafter, **settings)
        assert_same_replies(found, expected)
        assert [reply.forward_passes for reply in expected.completions] == [count, count]
        if source == "model":
            assert all(reply.forward_passes < count for reply in found.completions)

    ends = {"max_new_tokens": count, "end_ids": [expected.completions[0].ids[6]], **SAMPLING}
    found = generate(model, PROMPTS, drafter=drafter, **ends)
    assert_same_replies(found, generate(model, PROMPTS, **ends))
    onwards = [[*prompt, *reply.ids[:9], 5] for prompt, reply in zip(PROMPTS, found.completions, strict=True)]
    warm = generate(model, onwards, drafter=drafter, prefix=found.prefix, max_new_tokens=5, **SAMPLING)
    assert_same_replies(warm, generate(model, onwards, max_new_tokens=5, **SAMPLING))
    assert (warm.prefix.draft is not None) == (source == "model")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("said", "settings", "passes"),
    [
        # Three passes until three tokens match, and then eight tokens a pass.
        ("the quick brown fox jump", {"max_new_tokens": 24}, 3 + 3),
        ("the quick brown cat jump", {"max_new_tokens": 24}, 3 + 2 + 5 + 1),
        ("the quick brown fox jump", {"stop": "wn"}, 3 + 2),
        ("the quick brown fox jump", {"end_ids": [ord("b")]}, 3 + 1),
        ("the quick brown fox jumpthe quick brown f", {}, None),  # to the end of the context
        ("the quick brown fox jump", {"temperature": 1.4, "repetition_penalty": 1.1}, None),
    ],
)
def test_a_reply_that_repeats_its_prompt_takes_few_passes(scripted, tokenizer, said, settings, passes):
    prompt = tokenizer.encode("the quick brown fox jump")
    model = scripted(tokenizer.encode(said), after=len(prompt))
    found = generate(model, prompt, drafter=Drafter(), **settings)
    assert_same_replies(found, generate(model, prompt, **settings))
    assert passes is None or found.completions[0].forward_passes == passes


@pytest.mark.slow
def test_sampled_tokens_follow_the_models_distribution_where_drafts_are_checked(model, similar):
    """Against a pass with no cache and no sampler. The second token is the first that is drafted."""
    rows, prompt, size = 600, [1, 2, 3], model.tokenizer.vocab_size
    settings = {"temperature": 1, "max_new_tokens": 3, "context": 8, "top_k": 2, "chunk": 2}
    replies = generate(model, [prompt] * rows, drafter=Drafter(similar, 2), **settings).completions
    assert {reply.forward_passes for reply in replies} == {2, 3}
    read = jax.jit(lambda tokens: forward(model.config, model.params, tokens)[0])
    for ids in {reply.ids for reply in replies}:
        logits = read(np.array([[*prompt, *ids[:-1]]]))[0, len(prompt) - 1 :, :size]
        chances = np.exp(np.asarray(logits))
        expected = np.prod(chances[np.arange(3), ids] / np.sort(chances)[:, -2:].sum(axis=1))
        share = sum(reply.ids == ids for reply in replies) / rows
        assert abs(share - expected) < 4 * np.sqrt(expected * (1 - expected) / rows)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_on_accelerators_a_step_lowers_with_no_branch(model, monkeypatch, platform):
    monkeypatch.setattr(decoding, "CPU", decoding.ACCELERATOR)
    for module in "loop", "speculation":
        monkeypatch.delattr(f"jaxlm.generate.{module}.only_if")
    sampler, config = Sampler.create(GenerationConfig(**SAMPLING), 272), model.config

    def run(params, sampler, logits, text):
        state, _ = first_token(sampler, KVCache.empty(config, 1, 32), logits, 9)
        state, _ = decode(config, params, sampler, state, 2)
        return decode_with_ngrams(config, params, sampler, state, NgramState(text, np.int32(1)), 2, 3)

    arguments = model.params, sampler, np.zeros((1, 272), np.float32), np.zeros((1, 33), np.int32)
    module = jax.export.export(jax.jit(lambda *each: run(*each)[2]), platforms=[platform])(*arguments)
    assert "stablehlo.case" not in module.mlir_module() and "stablehlo.while" in module.mlir_module()


def test_on_a_cpu_a_step_does_not_copy_the_cache(model):
    sampler, config = Sampler.create(GenerationConfig(), 272), model.config
    state, _ = first_token(sampler, KVCache.empty(config, 1, 48), np.zeros((1, 272), np.float32), 9)
    ngrams = NgramState(np.zeros((1, 49), np.int32), np.int32(1))
    run = jax.jit(lambda *each: decode_with_ngrams(config, *each, 2, 3), donate_argnums=2)
    program = run.lower(model.params, sampler, state, ngrams).compile().as_text()
    keys = re.escape(f"f32[{','.join(map(str, jax.tree.leaves(state.cache.layers)[0].shape))}]")
    unfused = "".join(each for each in program.split("\n\n") if not each.lstrip().startswith("%fused"))
    assert re.search(keys, unfused) and not re.search(rf"= {keys}\S* copy\(", unfused)


def test_a_draft_model_with_another_tokenizer_is_refused(model):
    class Other(type(load_tokenizer("bytes"))):
        fingerprint = "another"

    with pytest.raises(UserError, match="another tokenizer"):
        generate(model, [1], drafter=Drafter(replace(model, tokenizer=Other())))
    with pytest.raises(UserError, match="1 to 64"):
        Drafter(tokens=0)


@pytest.mark.slow
def test_the_command_takes_drafts_from_ngrams_or_a_model(cli, monkeypatch, scripted, tokenizer):
    prompt = "the quick brown fox jump"
    model = replace(scripted(tokenizer.encode(prompt), after=len(prompt)), adds_start=False)
    monkeypatch.setattr("jaxlm.cli.generate.load_model", lambda *_: model)
    for flags, passes in (
        ([], 24),
        (["--draft", "N-gram"], 6),
        (["--draft", "small", "--draft-tokens", 11], 3),
    ):
        _, printed = cli("generate", "large", prompt, "--max-new-tokens", 24, "--json", *flags)
        (reply,) = json.loads(printed)["completions"]
        assert (reply["text"], reply["forward_passes"]) == (prompt, passes)
    assert "needs drafts" in cli("generate", "large", prompt, "--draft-tokens", 3)[0]
