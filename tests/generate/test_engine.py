from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxlm.errors import UserError
from jaxlm.generate import generate, remember
from jaxlm.generate.compiled import compiled_for
from jaxlm.kernels import decoding
from jaxlm.tokenizers.chat import chat_prompt, terminator_ids

PROMPTS = [[7], [1, 2, 3, 4], [9, 8, 7, 6, 5, 4, 3, 2, 1]]


def reply(model, prompt, **settings):
    (completion,) = generate(model, prompt, **{"max_new_tokens": 12} | settings).completions
    return completion


def assert_same(first, second):
    assert first.ids == second.ids
    np.testing.assert_allclose(first.log_probs, second.log_probs, atol=1e-4)


@pytest.mark.parametrize("length", [1, 17, 120], ids=["one token", "two chunks", "the cache grows"])
def test_tokens_and_log_probabilities_equal_a_pass_without_the_cache(model, recomputed, length, monkeypatch):
    monkeypatch.setattr(decoding, "CPU", decoding.CPU._replace(reserved_slots=0))
    prompt = np.random.default_rng(length).integers(256, size=length)
    completion = reply(model, prompt, max_new_tokens=20)
    expected = recomputed(prompt, completion.ids)[:, : model.tokenizer.vocab_size]
    assert list(completion.ids) == expected.argmax(axis=1).tolist()
    np.testing.assert_allclose(completion.log_probs, expected.max(axis=1), atol=1e-4)
    assert (completion.finish_reason, completion.prompt_tokens) == ("length", length)


def test_unequal_prompts_in_a_batch_equal_their_solo_runs_though_one_ends_early(model):
    end_ids = [reply(model, PROMPTS[1]).ids[2]]
    together = generate(model, PROMPTS, max_new_tokens=12, end_ids=end_ids).completions
    assert {completion.finish_reason for completion in together} == {"end", "length"}
    for prompt, completion in zip(PROMPTS, together, strict=True):
        assert_same(completion, reply(model, prompt, end_ids=end_ids))


def test_n_samples_equal_the_prompt_given_n_times(model):
    settings = {"temperature": 1.5, "max_new_tokens": 12}
    shared = generate(model, [PROMPTS[2]], n=3, **settings).completions
    for first, second in zip(shared, generate(model, [PROMPTS[2]] * 3, **settings).completions, strict=True):
        assert_same(first, second)
    assert len({each.ids for each in shared}) == 3


def test_samples_stand_in_the_order_of_their_prompts(scripted):
    completions = generate(scripted([]), [[1], [1, 2]], n=2, max_new_tokens=1).completions
    assert [each.prompt_tokens for each in completions] == [1, 1, 2, 2]


def test_a_chat_is_laid_out_by_the_template_and_ends_with_its_turn(scripted, tokenizer):
    chat = [{"role": "user", "content": "Hi"}]
    ids, said = chat_prompt(tokenizer, chat), [*tokenizer.encode("ok"), *terminator_ids(tokenizer)]
    model = replace(scripted(said, after=len(ids)), end_ids=())
    for prompts in chat, [chat]:
        completion = reply(model, prompts)
        assert (completion.text, completion.finish_reason, completion.prompt_tokens) == (
            "ok",
            "end",
            len(ids),
        )


def test_a_prompt_may_be_a_jax_array(model):
    assert_same(reply(model, jax.device_put(np.array(PROMPTS[1]))), reply(model, PROMPTS[1]))


def test_samples_do_not_depend_on_a_kept_cache(model):
    settings = {"temperature": 1.5, "top_p": 0.95, "repetition_penalty": 1.2, "seed": 3}
    expected = reply(model, PROMPTS[2], **settings)
    assert_same(reply(model, PROMPTS[2], prefix=remember(model, PROMPTS[2][:5]), **settings), expected)
    assert reply(model, PROMPTS[2], **settings | {"seed": 4}).ids != expected.ids


def test_lengths_and_settings_compile_no_more_than_there_are_buckets(model, caplog):
    compiled_for(model, 1).prefill.clear_cache()
    with jax.log_compiles():
        for length in range(3, 31):
            reply(
                model, range(length), seed=length, temperature=length % 3, top_k=length, max_new_tokens=length
            )
    compiled = [line.split()[1] for line in caplog.messages if line.startswith("Compiling")]
    assert compiled.count("jit(prefill)") == 1
    assert len(compiled) == len(set(compiled))


def test_a_short_reply_has_a_small_cache_whatever_the_context(model):
    assert generate(model, [1, 2], max_new_tokens=9).prefix.cache.capacity == 128 < model.config.context


def test_the_end_token_is_sampled_but_never_joins_the_cache(scripted, tokenizer):
    model = scripted([*tokenizer.encode("abc"), tokenizer.eos_id], after=4)
    generation = generate(model, [1, 2, 3, 4])
    (completion,) = generation.completions
    assert (completion.text, completion.finish_reason, completion.ids[-1]) == ("abc", "end", tokenizer.eos_id)
    assert generation.prefix.ids == ((1, 2, 3, 4, *tokenizer.encode("abc")),)
    assert generation.prefix.cache.lengths.tolist() == [7]


@pytest.mark.parametrize(("ends", "text"), [("cd", "ab"), ("db", "a")])
def test_any_of_several_end_ids_ends_a_reply(scripted, tokenizer, ends, text):
    assert reply(scripted(tokenizer.encode("abcd")), [1], end_ids=tokenizer.encode(ends)).text == text


@pytest.mark.parametrize("chunk", [1, 8])
def test_streaming_splits_no_character_and_never_shows_the_stop_string(scripted, tokenizer, chunk):
    model, pieces = scripted(tokenizer.encode("牠 睡🐈END and more")), []
    generation = generate(model, [1], stop="END", chunk=chunk, on_text=lambda _, text: pieces.append(text))
    assert pieces == (list("牠 睡🐈") if chunk == 1 else ["牠 睡", "🐈"])
    assert (generation.completions[0].text, generation.completions[0].finish_reason) == ("牠 睡🐈", "stop")
    assert generation.prefix.ids == ((1, *tokenizer.encode("牠 睡🐈EN")),)


@pytest.mark.parametrize(
    ("said", "stop", "text"),
    [
        ("ENEND!", ["END"], "EN"),
        ("the EN", ["END"], "the EN"),
        ("a, b. c", [".", ","], "a"),
        ("x", ["x"], ""),
    ],
)
def test_text_that_only_begins_a_stop_string_is_shown_in_the_end(scripted, tokenizer, said, stop, text):
    assert reply(scripted(tokenizer.encode(said)), [1], stop=stop, max_new_tokens=len(said)).text == text


def test_flat_logits_give_varied_tokens_that_repeat_by_seed_and_are_all_assigned(scripted, tokenizer):
    model, settings = scripted([]), {"temperature": 1, "max_new_tokens": 60, "end_ids": ()}
    samples = [reply(model, [1], seed=seed, **settings).ids for seed in (0, 0, 1, 2, 3)]
    assert samples[0] == samples[1] != samples[2]
    assert reply(model, [1], chunk=1, **settings).ids == samples[0], "the chunk size changes nothing"
    assert len(set(samples[0])) > 40
    assert max(map(max, samples)) < tokenizer.vocab_size


def test_an_unassigned_id_is_not_chosen_even_when_it_is_likeliest(scripted, tokenizer):
    assert reply(scripted([271]), [1], max_new_tokens=1).ids[0] < tokenizer.vocab_size


@pytest.mark.parametrize(("prompt", "new"), [(60, 5), (64, 1)])
def test_a_full_context_ends_the_reply_and_says_so(scripted, prompt, new):
    completion = reply(scripted([]), [1] * prompt, end_ids=())
    assert (len(completion.ids), completion.finish_reason) == (new, "context")


@pytest.mark.parametrize(
    ("prompts", "settings", "message"),
    [
        ([1] * 257, {}, "The prompt has 257 tokens, but the context holds 256"),
        ([1] * 9, {"context": 8}, "The prompt has 9 tokens, but the context holds 8"),
        ([1], {"context": 257}, "more than the model's 256"),
        ([1, 272], {}, "Id 272 is outside"),
        ([-1], {}, "Id -1 is outside"),
        ([1], {"end_ids": [272]}, "End id 272 is outside"),
        ([[1], []], {}, "The prompt is empty"),
        ([], {}, "There is no prompt"),
        ([1.5], {}, "neither text nor a list of ids"),
        ({"role": "user", "content": "Hi"}, {}, "list of messages"),
        ([1], {"n": 0}, "Make it 1 or more"),
        ([1], {"stop": ""}, "Bad stop"),
        ([1], {"temperature": float("nan")}, "Bad temperature"),
        ([1], {"temprature": 1}, "Did you mean temperature"),
        ([1], {"chunk": 0}, "would never finish"),
    ],
)
def test_a_mistake_is_named(model, prompts, settings, message):
    with pytest.raises(UserError, match=message):
        generate(model, prompts, **settings)


def test_weights_that_are_not_finite_give_an_error_and_no_text(model):
    broken = replace(model, params=model.params | {"head": model.params["head"] * np.nan})
    with pytest.raises(UserError, match="not finite"):
        generate(broken, [1])


@pytest.mark.parametrize(
    ("request_ids", "reused"),
    [([1, 2], 1), ([1, 2, 3, 4], 3), ([1, 9, 3], 1), ([1, 2, 3, 4, 5], 4), ([9], 0)],
)
def test_reuse_is_the_common_prefix_and_equals_a_cold_run(model, request_ids, reused):
    warm = reply(model, request_ids, prefix=remember(model, [1, 2, 3, 4]))
    assert warm.reused_tokens == reused
    assert_same(warm, reply(model, request_ids))


def test_forks_leave_the_original_readable_and_unchanged(model):
    prefix = remember(model, [1, 2, 3, 4])
    before = jax.tree.map(np.array, (prefix.cache, model.params))
    prompts = [[1, 2, 3, 4, 5], [1, 2, 9], [1, 2, 3, 4, 6, 7]]
    for _ in range(2):
        forks = generate(model, prompts, prefix=prefix, max_new_tokens=12)
    jax.tree.map(np.testing.assert_array_equal, (prefix.cache, model.params), before)
    assert [fork.reused_tokens for fork in forks.completions] == [4, 2, 4]
    for prompt, fork in zip(prompts, forks.completions, strict=True):
        assert_same(fork, reply(model, prompt))

    longer = [*prompts[1], *forks.completions[1].ids, 5]
    onwards = reply(model, longer, prefix=forks.prefix)
    assert onwards.reused_tokens == len(longer) - 2
    assert_same(onwards, reply(model, longer))


def test_a_rewound_prefix_reuses_only_what_it_kept(model):
    warm = reply(model, [1, 2, 3, 4, 5], prefix=remember(model, [1, 2, 3, 4]).rewind(2))
    assert warm.reused_tokens == 2
    assert_same(warm, reply(model, [1, 2, 3, 4, 5]))


def test_a_kept_cache_is_not_reused_under_other_weights(model):
    other = replace(model, params=model.params | {"embedding": -model.params["embedding"]})
    warm = reply(other, [1, 2, 3, 4], prefix=remember(model, [1, 2, 3, 4]))
    assert warm.reused_tokens == 0
    assert_same(warm, reply(other, [1, 2, 3, 4]))


@pytest.mark.parametrize("reason", ["end", "length", "stop"])
def test_the_next_turn_equals_a_cold_run_however_the_last_ended(model, reason):
    whole = reply(model, PROMPTS[1])
    letter = next(text for id in whole.ids if (text := model.tokenizer.decode([id])).isascii())
    settings = {"end": {"end_ids": [whole.ids[3]]}, "length": {}, "stop": {"stop": letter}}[reason]
    first = generate(model, PROMPTS[1], max_new_tokens=12, **settings)
    assert first.completions[0].finish_reason == reason
    transcript = [*PROMPTS[1], *first.completions[0].ids, 50, 51]
    warm = reply(model, transcript, prefix=first.prefix)
    assert warm.reused_tokens == len(transcript) - 3
    assert_same(warm, reply(model, transcript))
