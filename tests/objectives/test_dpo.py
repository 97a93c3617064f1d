import functools
import json
import shutil

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.data import DataConfig
from jaxlm.data.documents import TokenizedDocuments
from jaxlm.data.sources import single_pass
from jaxlm.errors import UserError
from jaxlm.objectives.dpo import Dpo, document_keys, with_reference
from jaxlm.objectives.pairs import score_pairs

CONFIG = jaxlm.ModelConfig(vocab_size=258, context=96, layers=1, width=16, heads=2, init_std=0.3)
RUN = """
base = "base"
corpus.files = "pairs.jsonl"
prepare.validation_fraction = 0.2
optimizer = {learning_rate = 0.01, warmup_steps = 1}
train = {steps = 8, batch_size = 2, checkpoint_every = 4, log_every = 1}
evaluate = {max_bytes = 20, languages = ["en"]}
"""


def tiny(seed):
    tokenizer = jaxlm.load_tokenizer("bytes")
    return jaxlm.LanguageModel(CONFIG, jaxlm.init_params(CONFIG, jax.random.key(seed)), tokenizer, (257,))


def random_pairs(count):
    """Documents as (ids, how many of them are the prompt)."""
    random, documents = np.random.default_rng(0), []
    for _ in range(count):
        prompt = random.integers(0, 258, random.integers(1, 5)).tolist()
        documents += [
            (prompt + random.integers(0, 258, random.integers(1, 7)).tolist(), len(prompt)) for _ in "ab"
        ]
    return documents


def paired(documents):
    scored = [[place >= prompt for place in range(len(ids))] for ids, prompt in documents]
    plain = TokenizedDocuments.from_lists([ids for ids, _ in documents], scored)
    return {"pairs": TokenizedDocuments(plain.tokens, plain.offsets, plain.scored, paired=True)}


@pytest.mark.slow
@pytest.mark.parametrize("settings", [Dpo(), Dpo(beta=0.5, sft_weight=0.3)])
def test_the_packed_loss_and_its_gradient_equal_plain_pytorch(settings, transformers, tmp_path):
    import torch

    policy, base, documents = tiny(0), tiny(1), random_pairs(7)
    (batch,) = single_pass(paired(documents), DataConfig(), length=31, batch_size=5)
    assert batch.segment_ids.max() >= 4 and not batch.segment_ids[-1].any(), (
        "rows are shared, and one is empty"
    )
    scores = np.reshape(jax.jit(score_pairs, static_argnums=0)(CONFIG, base.params, batch).log_probs, (5, -1))
    reference = {key: scores[row, at] for row in range(5) for at, key in enumerate(document_keys(batch, row))}

    def mean_loss(params):
        total, pairs, metrics = settings.loss(CONFIG, params, None, with_reference(batch, reference), None)
        return total / pairs, metrics["reward_accuracy"] / pairs

    (loss, accuracy), gradient = jax.jit(jax.value_and_grad(mean_loss, has_aux=True))(policy.params)

    def in_torch(params, name):
        jaxlm.export(jaxlm.LanguageModel(CONFIG, params, policy.tokenizer), tmp_path / name)
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)

    def log_prob(model, ids, prompt):
        log_probs = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        return sum(log_probs[place - 1, ids[place]] for place in range(prompt, len(ids)))

    model, frozen = in_torch(policy.params, "policy"), in_torch(base.params, "base")
    ours, theirs = (
        torch.stack([log_prob(each, *document) for document in documents]) for each in (model, frozen)
    )
    margins = (ours[0::2] - ours[1::2]) - (theirs[0::2] - theirs[1::2]).detach()
    lengths = torch.tensor([len(ids) - prompt for ids, prompt in documents[0::2]])
    losses = (
        -torch.nn.functional.logsigmoid(settings.beta * margins) - settings.sft_weight * ours[0::2] / lengths
    )
    losses.mean().backward()

    assert loss == pytest.approx(losses.mean().item(), rel=1e-5)
    assert accuracy == pytest.approx((margins > 0).float().mean().item())
    for found, weight in zip(in_torch(gradient, "gradient").parameters(), model.parameters(), strict=True):
        np.testing.assert_allclose(
            found.detach(), weight.grad, atol=1e-5 * weight.grad.abs().max().item() + 1e-7
        )


def test_a_stored_reference_of_the_first_version_still_finds_its_replies():
    stored = {"63d81955bc8542afbbe10e07": -1.5, "3e4def19e4f6c9fdef2fa09c": -2.5}
    (batch,) = single_pass(paired([([1, 2, 3], 2), ([1, 2, 4], 2)]), DataConfig(), 7, 1)
    assert with_reference(batch, stored)[1].tolist() == [[[-1.5, -2.5], [0, 0]]]


def test_a_pair_is_packed_or_dropped_whole():
    documents = [([1, 2], 1), ([1, 3], 1), ([4] * 5, 2), ([4] * 6, 2), ([5, 6, 7], 2), ([5, 6, 8], 2)]
    with pytest.raises(UserError, match="1 of the 3 pairs"):
        list(single_pass(paired(documents), DataConfig(), 9, 1))
    (batch,) = single_pass(paired(documents), DataConfig(drop_long_chats=True), 9, 1)
    assert batch.labels[batch.weights > 0].tolist() == [7, 8, 2, 3]
    with pytest.raises(UserError, match="isolate"):
        list(single_pass(paired(documents), DataConfig(isolate=False), 20, 1))


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jaxlm.export(tiny(0), "base")
    pairs = [{"prompt": f"{n}?", "chosen": "colour", "rejected": "color"} for n in range(10)]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    (tmp_path / "dpo.toml").write_text(RUN)
    return functools.partial(jaxlm.run_config, "dpo.toml")


@pytest.mark.slow
def test_a_run_on_pairs_learns_the_preference_and_resumes_without_its_base(run, tmp_path):
    result = run("run")
    assert result["first_val_loss"] == pytest.approx(np.log(2), abs=1e-4)
    assert result["val_loss"] < 0.3
    assert len(json.loads((tmp_path / "run/reference.json").read_text())["log_probs"]) == 20
    lines = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert [line["reward_accuracy"] for line in lines if "reward_accuracy" in line][-1] == 1

    for gone in ("base", "run/checkpoints/8"):
        shutil.rmtree(tmp_path / gone)
    assert run("run")["val_loss"] == result["val_loss"]


def test_settings_that_do_not_fit_the_records_are_refused(run, tmp_path):
    with pytest.raises(UserError, match="Name a base"):
        run("scratch", ["base=", "tokenizer.name=bytes"])
    (tmp_path / "pairs.jsonl").write_text('{"prompt": "a", "response": "b"}\n')
    with pytest.raises(UserError, match=r"\[dpo\] is set"):
        run("plain", ["dpo.beta=0.5"])
