import numpy as np
import pytest

from jaxlm.generate import generate
from jaxlm.hub import load_pretrained
from jaxlm.model import forward

GPT2 = "openai-community/gpt2"
PROMPTS = ["The history of the written word begins", "從前有一座山，山裡有"]


@pytest.mark.slow
@pytest.mark.parametrize("name", [GPT2, "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_logits_and_64_greedy_tokens_match_transformers(name, hub, transformers):
    """Where each of our tokens is their first choice after the ones before it, their greedy run is ours."""
    import jax
    import torch

    ours = load_pretrained(hub(name), dtype="float32")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompts = transformers.AutoTokenizer.from_pretrained(name)(PROMPTS).input_ids
    assert prompts == [ours.encode_prompt(prompt) for prompt in PROMPTS]
    assert ours.end_ids == (theirs.generation_config.eos_token_id,)

    with jax.default_matmul_precision("highest"):
        completions = generate(ours, PROMPTS, max_new_tokens=64, end_ids=()).completions
    rows = np.full((len(prompts), max(map(len, prompts)) + 64), -1)
    for row, prompt, completion in zip(rows, prompts, completions, strict=True):
        row[: len(prompt) + 64] = [*prompt, *completion.ids]
    real, rows = rows >= 0, rows.clip(0)
    in_prompt = np.arange(rows.shape[1]) < [[len(prompt)] for prompt in prompts]

    with torch.no_grad():
        expected = theirs(torch.tensor(rows)).logits
    for log_probs, prompt, completion in zip(expected.log_softmax(-1), prompts, completions, strict=True):
        best = log_probs[len(prompt) - 1 :][:64].max(-1)
        assert best.indices.tolist() == list(completion.ids)
        np.testing.assert_allclose(completion.log_probs, best.values, atol=1e-3, rtol=0)

    with jax.default_matmul_precision("highest"):
        found = torch.tensor(np.array(jax.jit(forward, static_argnums=0)(ours.config, ours.params, rows)[0]))

    def gap(label, first, second, where=real):
        gaps = (first - second).abs().amax(-1).numpy()[where]
        print(f"{name}, {label}: {gaps.max():.1e}, over 1e-3 at {(gaps > 1e-3).sum()} of {len(gaps)} places")
        return gaps.max()

    assert gap("logits on the prompts", found, expected, in_prompt) < 1e-3
    assert gap("log-probabilities", found.log_softmax(-1), expected.log_softmax(-1)) < 1e-3
    everywhere = gap("logits with the 64 tokens", found, expected)
    if name != GPT2:
        assert everywhere < 1e-3
        return
    # On its own text GPT-2 misses 1e-3, and so does transformers against itself in float64.
    with torch.no_grad():
        exact = theirs.double()(torch.tensor(rows)).logits
    assert gap("ours from float64", found, exact) < 3 * gap("theirs from float64", expected, exact)
