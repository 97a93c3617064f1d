import json
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import jaxlm
from jaxlm.adapt.vocabulary import grow_vocabulary
from jaxlm.errors import UserError
from jaxlm.model.lora import merge_adapters
from jaxlm.model.sharding import MeshConfig, make_mesh
from jaxlm.run.base import describe_base
from jaxlm.run.folder import RunFolder
from jaxlm.run.plan import new_plan
from jaxlm.run.text import Text
from jaxlm.tokenizers import new_token_pieces
from jaxlm.train import AdaptConfig, OptimizerConfig, TrainConfig, Trainer

ON_BASE = ["base=base", "tokenizer=", "model=", "evaluate.languages=[en, zh-TW]"]
EXTENDED = [*ON_BASE, "tokenizer.extend=base", "tokenizer.vocab_size=290"]


@pytest.fixture(scope="module")
def published():
    tokenizer = jaxlm.build_tokenizer(
        jaxlm.TokenizerConfig(kind="bpe", vocab_size=270),
        {"en": lambda: ["the cat sat on the mat all day"] * 9},
    )
    config = jaxlm.ModelConfig(
        vocab_size=tokenizer.vocab_size, context=32, layers=1, width=16, heads=2, tied_head=False
    )
    return jaxlm.LanguageModel(
        config, jaxlm.init_params(config, jax.random.key(7)), tokenizer, (tokenizer.eos_id,)
    )


@pytest.fixture
def base(project, published):
    jaxlm.export(published, project / "base")
    return published


def changed(model, base):
    old, new = (flatten_dict(each.params, sep="/") for each in (base, model))
    return {name for name in old if not np.array_equal(old[name], new[name])}


def trainer_for(base, **adapt):
    return Trainer(
        base.config, OptimizerConfig(), TrainConfig(), make_mesh(MeshConfig()), AdaptConfig(**adapt)
    )


def test_new_rows_start_as_the_mean_of_their_old_pieces(published):
    old = published.params
    grown = grow_vocabulary(old, {270: [1, 2], 271: [3, 3, 4]}, 272)
    for name in ("embedding", "head"):
        np.testing.assert_array_equal(grown[name][:270], old[name])
        expected = [(old[name][1] + old[name][2]) / 2, (2 * old[name][3] + old[name][4]) / 3]
        np.testing.assert_allclose(grown[name][270:], np.array(expected), atol=1e-7)


def test_lora_starts_as_the_base_and_frozen_parameters_cost_no_optimiser_state(published):
    trainer = trainer_for(published, lora_rank=2, lora_targets="attention/query")
    state = trainer.init(published.params)
    jax.tree.map(np.testing.assert_array_equal, merge_adapters(state.params, trainer.adapt), published.params)
    assert trainer.learning_parameters == 2 * 16 * 2
    assert sum(leaf.size for leaf in jax.tree.leaves(state.optimizer) if leaf.ndim) == 2 * (2 * 16 * 2)


@pytest.mark.parametrize(
    ("adapt", "message"),
    [
        ({"freeze": "layer_7"}, "'layer_7' matches no parameter"),
        ({"freeze": "layer"}, "'layer' matches no parameter"),
        ({"lora_rank": 2, "lora_targets": "q_proj"}, "'q_proj' matches no parameter"),
        ({"freeze": "*"}, "Every parameter is frozen"),
        ({"unfreeze": "embedding"}, "nothing is frozen"),
        ({"lora_targets": "query"}, "no rank"),
        ({"lora_alpha": 16}, "no rank"),
    ],
)
def test_a_pattern_that_does_nothing_or_too_much_is_refused(published, adapt, message):
    with pytest.raises(UserError, match=message):
        trainer_for(published, **adapt)


@pytest.mark.slow
def test_an_extended_run_reports_before_and_after_keeps_frozen_bits_and_outlives_its_base(base, project, cli):
    error, _ = cli("train-tokenizer", "text.jsonl", "--extend", "base", "--vocab-size", 290, "--out", "wider")
    assert error is None
    overrides = [*ON_BASE, "tokenizer.name=wider", "adapt.freeze=mlp"]
    result = jaxlm.run_config("tiny.toml", "run", overrides)
    before, model = result["before"], jaxlm.load("run")
    assert model.config.vocab_size == 270 + len(new_token_pieces(base.tokenizer, model.tokenizer)) > 270
    assert not any("/mlp/" in name for name in changed(model, base))
    assert "layer_0/attention/query/kernel" in changed(model, base)
    assert [row["language"] for row in result["premiums"]] == ["eng_Latn", "zho_Hant"]
    assert result["premiums"][1]["tokens"] < before["premiums"][1]["tokens"]
    assert [row["source"] for row in before["scores"] if row["corpus"] == "sample"] == [
        "eng_Latn",
        "zho_Hant",
    ]
    for old, new in zip(before["scores"], result["scores"], strict=True):
        assert (old["source"], old["bytes"]) == (new["source"], new["bytes"])
        assert old["loss"] == pytest.approx(np.log(270), abs=0.1)

    shutil.rmtree("base")
    shutil.rmtree("run/checkpoints/10")
    (project / "run/result.json").unlink()
    error, output = cli("run", "tiny.toml", *overrides, "--out", "run")
    assert (error, "Before" in output) == (None, True)
    windows = [row["window"] for row in RunFolder("run").read_result()["scores"]]
    assert windows == [row["window"] for row in result["scores"]]
    assert min(windows) < min(row["window"] for row in before["scores"])
    assert not changed(jaxlm.load("run"), model)


@pytest.mark.slow
def test_lora_on_chats_lowers_the_reply_loss_and_exports_merged(base, project, transformers):
    import torch

    chats = [{"prompt": f"Is {number} a cat?", "response": "no, it is not"} for number in range(12)]
    (project / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    result = jaxlm.run_config("tiny.toml", "run", [*ON_BASE, "corpus.files=chats.jsonl", "adapt.lora_rank=4"])
    assert result["val_loss"] < result["first_val_loss"]
    model = jaxlm.load("run")
    assert changed(model, base) == {
        name for name in flatten_dict(base.params, sep="/") if name.endswith("kernel")
    }

    jaxlm.export(model, project / "exported")
    ids = transformers.AutoTokenizer.from_pretrained("exported")(["Is 7 a cat?"]).input_ids
    assert ids == [model.encode_prompt("Is 7 a cat?")]
    theirs = transformers.AutoModelForCausalLM.from_pretrained("exported")(torch.tensor(ids)).logits.detach()
    np.testing.assert_allclose(jaxlm.forward(model.config, model.params, np.array(ids))[0], theirs, atol=1e-5)


@pytest.mark.slow
def test_with_lora_the_rows_of_new_tokens_still_learn(base):
    result = jaxlm.run_config(
        "tiny.toml", "run", [*EXTENDED, "adapt.lora_rank=1", "adapt.lora_targets=query"]
    )
    assert result["learning_parameters"] == 2 * 16 + 2 * 16 * result["vocab_size"]
    assert result["vocab_size"] > 270


def plan_on(base, overrides):
    config = jaxlm.read_config("tiny.toml", [*ON_BASE, *overrides])
    return new_plan(Text(config, "prepared"), base, describe_base(base, config))


def test_with_lora_new_tokens_learn_even_if_they_fit_the_bases_spare_rows(base, cli):
    cli("train-tokenizer", "text.jsonl", "--extend", "base", "--vocab-size", 290, "--out", "wider")
    roomy = replace(base, config=base.config.model_copy(update={"vocab_size": 320}))
    plan = plan_on(roomy, ["tokenizer.name=wider", "adapt.lora_rank=1"])
    assert plan.config.adapt.unfreeze == ("embedding", "head")


def test_fine_tuning_on_chats_adds_no_start_token_that_the_base_did_not(base, project):
    settings = project / "base/tokenizer_config.json"
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"chat_template": template}))
    (project / "chats.jsonl").write_text('{"prompt": "A cat?", "response": "no"}\n')
    chatty = replace(base, tokenizer=jaxlm.load_tokenizer("base"), adds_start=False)
    assert not plan_on(chatty, ["corpus.files=chats.jsonl"]).with_weights({}).adds_start
    assert not plan_on(chatty, []).with_weights({}).adds_start, "nor does raw text, on a chat model"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tokenizer.name=bytes", "not an extension"),
        ("model.width=32", "model.width is 16 in the base"),
        ("adapt.freeze=decoder", "matches no parameter"),
        ("corpus.files=unanswered.jsonl", "nothing to score"),
    ],
)
def test_what_cannot_be_adapted_is_refused_in_one_line(base, project, cli, override, message):
    (project / "unanswered.jsonl").write_text('{"messages": [{"role": "user", "content": "Hello?"}]}\n')
    error, _ = cli("run", "tiny.toml", *ON_BASE, override, "--out", "run")
    assert message in error
    assert "\n" not in error
    assert not (project / "run/run.json").exists()
