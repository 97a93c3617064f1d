import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.errors import UserError
from jaxlm.generate import generate
from jaxlm.hub import load_pretrained
from jaxlm.inspect import trace_prompt

PROMPT = "小貓跳上沙發，牠"


@pytest.mark.slow
def test_gpt2_shows_what_transformers_computes(hub, transformers):
    import torch

    name = hub("openai-community/gpt2")
    trace = trace_prompt(load_pretrained(name), PROMPT, new_tokens=0)
    peer = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")
    assert trace.ids == transformers.AutoTokenizer.from_pretrained(name)(PROMPT).input_ids
    with torch.no_grad():
        output = peer(torch.tensor([trace.ids]), output_attentions=True, output_hidden_states=True)
        table = torch.nn.functional.normalize(peer.transformer.wte.weight)
        cosines = (table[trace.ids] @ table.T).topk(6).values[:, 1:]
        middle = peer.lm_head(peer.transformer.ln_f(output.hidden_states[6][0])).argmax(-1)

    hidden = torch.cat(output.hidden_states).numpy()
    errors = {
        "attention": np.abs(trace.attention - torch.cat(output.attentions).numpy()).max(),
        "hidden": (np.linalg.norm(trace.hidden - hidden, axis=-1) / np.linalg.norm(hidden, axis=-1)).max(),
        "row sums": np.abs(trace.attention.sum(axis=-1) - 1).max(),
    }
    print(errors)
    assert max(errors.values()) < 2e-5
    assert not np.triu(trace.attention, 1).any()

    likeliest = output.logits[0].softmax(-1).topk(5)
    assert [[each.id for each in row] for row in trace.predictions] == likeliest.indices.tolist()
    chances = [[each.score for each in row] for row in trace.predictions]
    np.testing.assert_allclose(chances, likeliest.values, atol=1e-4)
    np.testing.assert_allclose([[each.score for each in row] for row in trace.neighbours], cosines, atol=1e-5)
    assert [each.id for each in trace.lens[6]] == middle.tolist()


def test_the_cache_takes_in_a_token_only_when_it_is_fed(tiny):
    trace = trace_prompt(tiny, "猫", new_tokens=4)
    assert trace.pieces[1:] == ["猫¹", "猫²", "猫³"]
    assert [step.cache_lengths for step in trace.steps] == [[length] * 2 for length in (4, 5, 6, 7)]
    assert trace.steps[0].cache_bytes == [4 * 2 * 8 * 4] * 2  # tokens × (key, value) × head size × float32
    chosen = [step.chosen.id for step in trace.steps]
    assert [step.fed for step in trace.steps] == [trace.ids, *([id] for id in chosen[:-1])]
    (completion,) = generate(tiny, "猫", max_new_tokens=4).completions
    assert (tuple(chosen), trace.continuation) == (completion.ids, completion.text)


def test_decoding_ends_with_the_context_and_a_longer_prompt_is_refused(tiny):
    assert trace_prompt(tiny, "猫", new_tokens=500).steps[-1].cache_lengths == [64, 64]
    with pytest.raises(UserError, match="context holds 64"):
        trace_prompt(tiny, "a" * 64)


def test_a_hybrid_model_shows_the_layers_that_have_attention_weights():
    tokenizer = jaxlm.load_tokenizer("bytes")
    delta = {"key_heads": 1, "value_heads": 2, "key_size": 8, "value_size": 8}
    config = jaxlm.ModelConfig(
        vocab_size=tokenizer.vocab_size, layers=2, width=16, heads=2, delta_net=delta, delta_layers=[0]
    )
    model = jaxlm.LanguageModel(config, jaxlm.init_params(config, jax.random.key(0)), tokenizer)
    recurrent, full = trace_prompt(model, "cat", new_tokens=0).attention
    assert not recurrent.any()
    np.testing.assert_allclose(full.sum(axis=-1), 1, rtol=1e-5)
