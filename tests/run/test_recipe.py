"""Adapting with nothing but a base and text: defaults, budgets, replay, the rate search and the verdict."""

import dataclasses
import json
import math
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import jaxlm
from jaxlm.adapt.defaults import DatasetStats, fill_defaults
from jaxlm.adapt.mixing import with_added_sources
from jaxlm.adapt.replay import sample_base
from jaxlm.data.config import DataConfig
from jaxlm.data.mixture import Mixture
from jaxlm.errors import UserError
from jaxlm.evaluate import EvaluationConfig
from jaxlm.model import cross_entropy, forward
from jaxlm.objectives import Shard
from jaxlm.objectives.replay_kl import draw_labels
from jaxlm.run.folder import RunFolder
from jaxlm.run.job import Job
from jaxlm.run.measure import scoring_window
from jaxlm.run.report_card import report_card
from jaxlm.run.resolve import resolve
from jaxlm.run.start import open_job, start_run
from jaxlm.train import make_schedule
from jaxlm.train.rate_search import search_rate

LINES = jaxlm.load_parallel("sample", ["tr", "es"]).lines
ADAPT = ["base=base", "corpus.files=my-text"]
EXTENDED = ["tokenizer.extend=base", "tokenizer.vocab_size=400"]


@pytest.fixture
def base(tmp_path, monkeypatch):
    """A random model, which any training makes better, beside Turkish and Spanish text."""
    monkeypatch.chdir(tmp_path)
    for folder, language in ("my-text", "tur_Latn"), ("other", "spa_Latn"):
        (tmp_path / folder).mkdir()
        records = "".join(json.dumps({"text": line}) + "\n" for line in LINES[language])
        (tmp_path / folder / f"{language}.jsonl").write_text(records)
    texts = {"en": lambda: ["the cat sat on the mat all day"] * 9}
    tokenizer = jaxlm.build_tokenizer(jaxlm.TokenizerConfig(kind="bpe", vocab_size=270), texts)
    config = jaxlm.ModelConfig(vocab_size=tokenizer.vocab_size, context=32, layers=1, width=16, heads=2)
    params = jaxlm.init_params(config, jax.random.key(7))
    model = jaxlm.LanguageModel(config, params, tokenizer, (tokenizer.eos_id,))
    jaxlm.export(model, "base")
    return model


def settled(*overrides, tokens=10**6, **stats):
    config = jaxlm.read_config("adapt", [*ADAPT, "model.context=8192", "model.width=576", *overrides])
    steps = lambda config: tokens / (config.train.batch_size * config.row_length)  # noqa: E731
    return fill_defaults(resolve(config, 300, None), DatasetStats(tokens, steps, **stats))[0]


def drawn(config):
    return config.train.steps * config.train.batch_size * config.row_length


def test_with_no_budget_the_text_is_read_once_beside_its_replay():
    config = settled()
    assert drawn(config) * (1 - config.replay.share) == pytest.approx(10**6, rel=0.01)
    assert config.optimizer.warmup_steps < config.train.steps / 5


@pytest.mark.parametrize("setting", ["replay.files=other", "replay.share=0", "replay.divergence=0"])
def test_only_a_divergence_from_the_base_earns_a_higher_rate(setting):
    held, loose = settled(), settled(setting)
    assert held.replay.divergence and not loose.replay.divergence
    assert loose.optimizer.learning_rate < 1e-4 < held.optimizer.learning_rate


@pytest.mark.parametrize("budget", [10**5, 10**7, 10**10])
def test_a_budget_of_tokens_is_never_passed_and_pays_for_fitting_too(budget):
    config = settled(f"train.tokens={budget}", has_new_tokens=True)
    assert 0.98 * budget < drawn(config) + config.adapt.fit_tokens <= budget
    assert config.adapt.fit_tokens and not config.model.tied_head


def test_a_loss_of_ones_own_changes_neither_the_replay_nor_the_rate():
    ours, theirs = settled(), settled("train.loss=a:b")
    assert (theirs.replay, theirs.optimizer) == (ours.replay, ours.optimizer)


def test_repeated_text_gets_early_stopping_and_then_a_regulariser_unless_the_config_says_otherwise():
    once, thrice, often = (settled(f"train.epochs={epochs}") for epochs in (1, 3, 16))
    assert [each.train.early_stopping for each in (once, thrice, often)] == [False, True, True]
    assert [each.replay.share for each in (once, thrice, often)] == [0.1, 0.1, 0.3]
    tiny = settled("train.epochs=16", "model.width=96")
    assert (often.model.dropout, tiny.model.dropout, tiny.replay.share) == (0, 0.1, 0.1)
    assert often.train.validate_every <= math.ceil(often.train.steps / 16)
    assert settled("train.epochs=16", "model.width=96", "model.dropout=0").model.dropout == 0
    assert settled("train.epochs=16", "train.early_stopping=false").replay.share == 0.1


def test_fitting_cannot_take_the_whole_budget():
    with pytest.raises(UserError, match="leaves none to train on"):
        settled("train.tokens=5000", "adapt.fit_tokens=6000", has_new_tokens=True)


def test_what_a_config_says_wins_and_chats_get_rows_that_hold_them():
    config = settled(
        "optimizer.learning_rate=0.5", "train.steps=7", "train.micro_batch_size=3", longest_chat=700
    )
    assert (config.optimizer.learning_rate, config.train.steps, config.row_length) == (0.5, 7, 1024)
    assert config.train.batch_size % 3 == 0 and config.replay.share == 0


def test_pairs_get_a_lower_rate_and_more_rows_than_chats():
    chats, pairs = (settled(longest_chat=700, has_pairs=each) for each in (False, True))
    assert pairs.optimizer.learning_rate < chats.optimizer.learning_rate / 2
    assert pairs.train.batch_size >= 8 > chats.train.batch_size


def test_only_a_short_run_that_starts_as_its_base_is_interpolated_and_has_little_momentum():
    short, long = (settled(f"train.tokens={tokens}", starts_as_base=True) for tokens in (10**5, 10**9))
    assert short.optimizer.interpolation < 1 == long.optimizer.interpolation
    assert short.optimizer.beta1 < 0.9 == long.optimizer.beta1
    assert settled("train.tokens=100000", has_new_tokens=True).optimizer.interpolation == 1


def test_replay_ends_a_sample_where_its_bytes_break(base):
    samples = sample_base(base, 200, seed=0)
    assert any(text for text, _ in samples) and not any("\ufffd" in text for text, _ in samples)


def test_a_later_budget_replaces_an_earlier_one_but_two_at_once_are_refused():
    assert jaxlm.read_config("quickstart", ["train.epochs=2"]).train.epochs == 2
    with pytest.raises(UserError, match="only one of steps, tokens and epochs"):
        jaxlm.read_config("quickstart", ["train.epochs=2", "train.steps=5"])


@pytest.mark.parametrize("best", [2e-5, 1e-3, 7e-3])
def test_the_search_finds_the_bottom_of_a_bowl_from_either_side(best):
    rate, trials = search_rate(lambda rate: math.log(rate / best) ** 2 if rate < 0.05 else math.nan, 1e-3)
    assert rate == pytest.approx(best, rel=0.05) and min(trials) < best < max(trials)


def test_the_search_backs_away_from_rates_that_diverge():
    rate, _ = search_rate(lambda rate: -rate if rate < 2e-4 else math.inf, 1e-3)
    assert rate == pytest.approx(1e-3 / 9, rel=0.05)
    with pytest.raises(UserError, match="diverged at every rate"):
        search_rate(lambda rate: math.nan, 1e-3)


def planned(*overrides, out="run"):
    return start_run(open_job(Job(jaxlm.read_config("adapt", [*ADAPT, *overrides]), RunFolder(out))))


@pytest.mark.slow
def test_an_extension_is_scored_on_no_more_text_at_once_than_its_base(base):
    plan, texts = planned(*EXTENDED).plan, LINES["tur_Latn"]
    model = plan.with_weights({})
    theirs, ours = (sum(map(len, each.tokenizer.encode_batch(texts))) for each in (base, model))
    assert RunFolder("run").read_base_tokenizer().fingerprint == base.tokenizer.fingerprint
    assert scoring_window(plan, base, texts) == 32
    assert 24 > scoring_window(plan, model, texts) == pytest.approx(32 * ours / theirs, abs=1.5)


@pytest.mark.slow
def test_a_language_that_the_packaged_sample_lacks_can_be_scored(base, tmp_path):
    (tmp_path / "news.csv").write_text("en,ig\nGood morning,Ụtụtụ ọma\n", encoding="utf-8")
    measurer = planned("evaluate.files=news.csv", "evaluate.languages=[ig]").measurer
    assert list(measurer.suite.files["news.csv"]) == ["ibo_Latn"]
    assert [row["language"] for row in measurer.premiums(base.tokenizer)] == ["eng_Latn"]


@pytest.mark.slow
def test_a_base_is_scored_on_replies_that_hold_new_tokens(base, tmp_path):
    pairs = [
        {"prompt": f"{n}?", "response": line[:12], "language": "tr"}
        for n, line in enumerate(LINES["tur_Latn"])
    ]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    extended = ["tokenizer.extend=base", "tokenizer.vocab_size=290"]
    run = planned("corpus.files=pairs.jsonl", *extended)
    plan = run.plan
    (held_out,), (found,) = (
        plan.store.validation.values(),
        run.measure(base)["replies"],
    )
    assert held_out.tokens[held_out.scored].max() >= base.tokenizer.vocab_size

    texts = plan.store.validation_texts(found["source"])
    documents = jaxlm.corpus.read_documents(jaxlm.CorpusConfig(files="pairs.jsonl"))
    (expected,) = jaxlm.bits_per_byte(base, {"": [each for each in documents if each.text in texts]})
    assert found["tokens"] == expected.tokens
    assert found["bits_per_byte"] == pytest.approx(expected.bits_per_byte, rel=1e-4)


@pytest.mark.slow
def test_text_that_is_replayed_or_that_replay_shares_with_the_corpus_counts_as_trained_on(base, tmp_path):
    (tmp_path / "more").mkdir()
    for language, lines in jaxlm.load_parallel("sample", ["en", "tr"]).lines.items():
        records = "".join(json.dumps({"text": line}) + "\n" for line in lines)
        (tmp_path / f"more/{language}.jsonl").write_text(records)
    scores = planned("replay.files=more").measure(base)["scores"]
    shares = {(row["corpus"], row["source"]): row["trained_on"] for row in scores}
    assert shares["sample", "eng_Latn"] > 0.5 and shares["replay", "tur_Latn"] > 0.5
    assert shares["replay", "eng_Latn"] is None, "what the base trained on cannot be known"


@pytest.mark.slow
def test_a_branch_goes_on_as_its_trunk_did_and_no_card_calls_a_damaged_start_its_base(base):
    trunk = [*EXTENDED, "train.steps=4", "train.batch_size=2", "train.keep_every=2", "evaluate.max_bytes=99"]
    jaxlm.run_config("adapt", "trunk", [*ADAPT, *trunk])
    branch = ["base=trunk/checkpoints/2", "optimizer.from_base=true", *trunk[len(EXTENDED) :]]
    jaxlm.run_config("adapt", "branch", [*ADAPT, *branch])
    ours, theirs = jaxlm.load("branch"), jaxlm.load("trunk")
    jax.tree.map(np.testing.assert_array_equal, ours.params, theirs.params)
    before = {row["Measure"]: row["Before"] for row in theirs.card["results"]}
    assert before["bits per byte"] and "loss per token" not in before


@pytest.mark.slow
def test_one_line_ends_in_a_verdict_and_a_stored_run_keeps_its_settings(base, tmp_path, cli, monkeypatch):
    error, printed = cli("run", "adapt", *ADAPT)
    assert error is None and printed.index("Better than its base in") > printed.index("Validation loss")
    result = json.loads(cli("run", "adapt", *ADAPT, "--json")[1])
    (row,) = (row for row in result["verdict"] if row["language"] == "tur_Latn")
    (store,) = (tmp_path / "runs/adapt/prepared").glob("store-*")
    texts = {"": jaxlm.prepare.open_store(store, base.tokenizer).validation_texts("tur_Latn")}
    before, after = (
        jaxlm.bits_per_byte(each, texts)[0].bits_per_byte for each in (base, jaxlm.load("runs/adapt"))
    )
    assert (row["before"], row["after"]) == pytest.approx((before, after), rel=1e-5)
    assert row["difference_interval"][0] < row["difference"] < row["difference_interval"][1] < 0
    assert row["tokens_before"] == row["tokens_after"] and row["decode_seconds_after"] is None
    assert {each["source"]: round(each["share"], 2) for each in result["sources"]} == {
        "replay": 0.1,
        "tur_Latn": 0.9,
    }
    assert result["settings"]["optimizer.interpolation"] < 1
    first = json.loads((tmp_path / "runs/adapt/metrics.jsonl").read_text().splitlines()[0])
    assert first["step"] == 0 and first["val_bits_per_byte"] == pytest.approx(before, rel=0.03)
    assert "Better than its base in" in (tmp_path / "runs/adapt/report.html").read_text()

    monkeypatch.setattr("jaxlm.adapt.defaults.RATE_TIMES_WIDTH", 1e-4)
    assert json.loads(cli("run", "adapt", *ADAPT, "--json")[1]) == result
    assert json.loads(cli("run", "runs/adapt/config.toml", "--out", "runs/adapt", "--json")[1]) == result
    assert "optimizer.learning_rate" in cli("run", "adapt", *ADAPT, "optimizer.learning_rate=0.1")[0]


@pytest.mark.slow
def test_the_users_other_text_is_replayed_and_judged_and_the_rate_is_searched(base, tmp_path):
    settings = [*ADAPT, "replay.files=other", "replay.share=0.25", "optimizer.learning_rate=auto"]
    result = jaxlm.run_config("adapt", "run", settings)
    assert {each["source"]: round(each["share"], 2) for each in result["sources"]}["replay spa_Latn"] == 0.25
    assert ("replay", "spa_Latn") in {(row["corpus"], row["language"]) for row in result["verdict"]}
    search = result["rate_search"]
    best = min(search["trials"], key=lambda trial: trial["val_loss"] or math.inf)
    assert len(search["trials"]) >= 3 and 0.5 < search["learning_rate"] / best["learning_rate"] < 2
    logged = [line["learning_rate"] for line in RunFolder("run").read_metrics() if "learning_rate" in line]
    config = jaxlm.read_config("run/config.toml")
    found = config.optimizer.model_copy(update={"learning_rate": search["learning_rate"]})
    assert logged[-1] == pytest.approx(make_schedule(found, config.train.steps)(config.train.steps - 1))
    assert min(trial["learning_rate"] for trial in search["trials"]) < best["learning_rate"]
    assert jaxlm.run_config("adapt", "run", settings) == result
    (replayed,) = report_card("run", EvaluationConfig(files=["other"]))["rows"]
    assert replayed["trained_on"] > 0.5
    (tmp_path / "other/more.txt").write_text("Otra frase.")
    with pytest.raises(UserError, match="the text to replay"):
        jaxlm.run_config("adapt", "run", settings)


@pytest.mark.slow
def test_fitted_rows_start_lower_than_the_mean_and_export_as_an_ordinary_checkpoint(base, transformers):
    jaxlm.run_config(
        "adapt", "trained", [*ADAPT, "train.steps=150", "optimizer.learning_rate=0.02", "replay.share=0"]
    )
    extended = ["base=trained", "corpus.files=my-text", "tokenizer.extend=trained/tokenizer", "train.steps=1"]
    extended += ["tokenizer.vocab_size=auto", "tokenizer.min_count=10", "replay.share=0"]
    mean, fitted = (
        jaxlm.run_config("adapt", f"fit-{tokens}", [*extended, f"adapt.fit_tokens={tokens}"])
        for tokens in (0, 8000)
    )
    assert fitted["first_val_loss"] < 0.95 * mean["first_val_loss"]
    assert fitted["verdict"][0]["tokens_after"] < 0.9 * fitted["verdict"][0]["tokens_before"]

    import torch

    model = jaxlm.load("fit-8000")
    jaxlm.export(model, "exported")
    ids = [model.encode_prompt(LINES["tur_Latn"][0])[:32]]
    theirs = transformers.AutoModelForCausalLM.from_pretrained("exported")(torch.tensor(ids)).logits
    ours, _ = jaxlm.forward(model.config, model.params, np.array(ids))
    np.testing.assert_allclose(ours, theirs.detach(), atol=1e-4)


def test_a_branch_with_text_to_replay_does_not_inherit_the_divergence():
    def divergence(*settings):
        config = jaxlm.read_config("adapt", [*ADAPT, "optimizer.from_base=true", *settings])
        kept = {"replay.share": 0.1, "replay.divergence": 4.0}
        return fill_defaults(config, DatasetStats(1, lambda config: 1), kept)[0].replay.divergence

    assert (divergence(), divergence("replay.files=other"), divergence("train.loss=a:b")) == (4, 0, 4)


def test_where_windows_overlap_the_base_labels_from_the_most_context(base):
    base = dataclasses.replace(base, params=jax.tree.map(lambda leaf: 40 * leaf, base.params))
    ids = np.random.default_rng(0).integers(270, size=(1, 65))
    samples = {"replay": jaxlm.data.TokenizedDocuments.from_lists(ids.tolist())}
    mixture = Mixture(samples, DataConfig(stride=8), length=32, batch_size=1)
    run = dataclasses.replace(planned().context, mixture=mixture, base=lambda: base)
    counts = jax.nn.one_hot(draw_labels(run)[:32], 270).sum(axis=1)
    wanted = 64 * jax.nn.softmax(forward(base.config, base.params, ids[:, :32])[0][0])
    np.testing.assert_allclose(counts, wanted, atol=1.01)


def test_the_loss_on_the_bases_labels_is_the_divergence_from_it(base):
    def reader(*settings, **changes):
        run = planned("base=sharp", "replay.share=0.5", *settings)
        context = dataclasses.replace(with_added_sources(run.context, None, list), **changes)
        return context, lambda *shard: run.plan.objective.batch(context, 0, Shard(*shard), None)[0]

    sharp = jax.tree.map(lambda leaf: 8 * leaf, base.params)  # or every token would be about as likely
    jaxlm.export(dataclasses.replace(base, params=sharp), "sharp")
    run, read = reader()
    plain, batch = run.batch(0), read()
    is_replay = batch.weights.max(axis=1) == run.config.replay.divergence
    assert is_replay.mean() == pytest.approx(0.5, abs=0.05)
    assert (batch.labels[~is_replay] == plain.labels[~is_replay, :, None]).all()
    np.testing.assert_array_equal(read(1, 2).labels, np.split(batch.labels, 2)[1])

    replayed = jax.tree.map(lambda rows: rows[is_replay], batch)

    def log_probs(params):
        inputs = replayed.inputs, replayed.positions, replayed.segment_ids
        return jax.nn.log_softmax(forward(base.config, params, *inputs)[0])

    def exact(params):
        return -((np.exp(log_probs(sharp)) * log_probs(params)).sum(axis=-1) * replayed.weights).sum()

    def of(batch):
        return lambda params: cross_entropy(base.config, params, batch)[0]

    other = jax.tree.map(lambda leaf: leaf / 2, sharp)
    np.testing.assert_allclose(of(replayed)(other), exact(other), rtol=0.005)
    wanted, found = (ravel_pytree(jax.grad(loss)(other))[0] for loss in (exact, of(replayed)))
    assert np.linalg.norm(found - wanted) < 0.03 * np.linalg.norm(wanted)
    # At the base the divergence has no gradient, so what is found there is noise.
    one_label = replayed._replace(labels=plain.labels[is_replay])
    quiet, noisy = (optax.tree.norm(jax.grad(of(each))(sharp)) for each in (replayed, one_label))
    assert quiet < noisy / 10

    # The run keeps its labels, and draws them again if they are damaged.
    Path("run/replay_labels.safetensors").write_bytes(b"cut")
    np.testing.assert_array_equal(reader()[1]().labels, batch.labels)
    np.testing.assert_array_equal(reader(base=None)[1]().labels, batch.labels)
    with pytest.raises(UserError, match=r"not with replay\.files"):
        planned("replay.divergence=1", "replay.files=other")


@pytest.mark.slow
def test_a_loss_of_ones_own_trains_with_the_same_penalty_as_the_built_in_one(base):
    settings = [*ADAPT, "train.steps=4", "train.batch_size=4", "train.log_every=1", "replay.share=0.4"]
    curves = []
    for name, loss in ("ours", []), ("own", ["train.loss=jaxlm.model:cross_entropy"]):
        jaxlm.run_config("adapt", name, [*settings, *loss, "evaluate.max_bytes=99"])
        curves.append([line["loss"] for line in RunFolder(name).read_metrics() if "loss" in line])
    assert curves[1] == pytest.approx(curves[0], rel=1e-5)
