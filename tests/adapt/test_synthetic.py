"""The chats that a run makes for a chat model: replayed, paired from sentences, or written by a model."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.adapt import chat_writer, exchanges, faults, sentence_pairs
from jaxlm.adapt.exchanges import Exchange, encoded, is_chat_model, prompt_ids
from jaxlm.adapt.extension import mixture_streams
from jaxlm.adapt.replay import replay_sources
from jaxlm.adapt.sentence_pairs import related_sentences, sample_sentences
from jaxlm.adapt.synthetic import corpus_sequences, synthetic_sources
from jaxlm.data import DataConfig, TokenizedDocuments, pad
from jaxlm.data.mixture import Mixture
from jaxlm.errors import UserError
from jaxlm.objectives.unlikelihood import Unlikelihood
from jaxlm.prepare import PrepareConfig, clean_corpus, make_store
from jaxlm.run.config import RunConfig
from jaxlm.run.forecast import forecast
from jaxlm.storage.places import place_at
from jaxlm.tokenizers.chat_setup import with_template
from jaxlm.tokenizers.chat_template import PLAIN_TEMPLATE
from jaxlm.train.cache import RunCache

TOKENIZER = with_template(jaxlm.load_tokenizer("bytes"), PLAIN_TEMPLATE)
END = TOKENIZER.eos_id
WRAPPING = with_template(
    TOKENIZER,
    "{% for message in messages %}{{ message.role }}:{% if message.role == 'assistant' %}"
    "(final answer) {{ message.content }}{{ bos_token }}{% else %}{{ message.content }}{% endif %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}",
)
"""It has the model write layout round its words, as gpt-oss's and Aya's templates do."""
# Model-written. Each pair shares a subject.
RELATED = {
    "tur_Latn": [
        ("Kaplumbağalar çok yavaş yürür.", "Denizde kaplumbağalar yüzer."),
        ("Portakal kışın olgunlaşır.", "Annem pazardan portakal aldı."),
        ("Trenler bu istasyonda durmaz.", "Eski istasyon müze yapıldı."),
    ],
    "zho_Hant": [
        ("烏龜在沙灘上慢慢走。", "弟弟養了兩隻小烏龜。"),
        ("冬天的橘子特別香甜。", "媽媽從市場買了橘子。"),
        ("火車不在這個小鎮停。", "他們搭火車前往花蓮。"),
    ],
}


@pytest.fixture(scope="module")
def chat_model():
    config = jaxlm.ModelConfig(vocab_size=258, context=256, layers=1, width=16, dtype="float32")
    return jaxlm.LanguageModel(config, jaxlm.init_params(config, jax.random.key(0)), TOKENIZER, (END,))


def test_a_base_model_that_only_carries_a_template_is_no_chat_model(chat_model):
    assert is_chat_model(chat_model)
    assert not is_chat_model(replace(chat_model, end_ids=(0,)))
    assert not is_chat_model(replace(chat_model, tokenizer=jaxlm.load_tokenizer("bytes")))


def test_a_model_that_always_reasons_gets_no_chats(chat_model):
    template = PLAIN_TEMPLATE.replace("'assistant:\n'", "'assistant:\n<think>\n'")
    assert not is_chat_model(replace(chat_model, tokenizer=with_template(TOKENIZER, template)))


def test_faults_are_planted_inside_a_replys_layout():
    chats = [Exchange(*pair) for pair in RELATED["tur_Latn"]] * 10
    opening, closing = WRAPPING.encode("(final answer) "), [WRAPPING.bos_id, END]
    sequences = corpus_sequences(WRAPPING, chats, np.random.default_rng(0))
    for chat, (ids, weights) in zip(chats, sequences, strict=True):
        start = len(prompt_ids(WRAPPING, chat.prompt))
        layout = [*range(start, start + len(opening)), -2, -1]
        assert [(ids[place], weights[place]) for place in layout] == [(id, 1) for id in opening + closing]


def test_a_written_reply_loses_its_layout_and_a_long_prompt_fits(chat_model, monkeypatch):
    def generate(model, prompts, *_, **__):
        assert len(prompts[0]) == model.config.context
        text = "(final answer) Yes." + WRAPPING.decode([WRAPPING.bos_id])
        return SimpleNamespace(completions=[SimpleNamespace(text=text, finish_reason="end")])

    monkeypatch.setattr(exchanges, "generate", generate)
    model, prompt = replace(chat_model, tokenizer=WRAPPING), "Why? " * 80
    assert exchanges.reply_to(model, [prompt], jaxlm.GenerationConfig(), False) == [(prompt, "Yes.", True)]


def test_a_reply_that_was_cut_off_is_not_closed():
    ((_, written),) = encoded(WRAPPING, [Exchange("Why?", "Because", ends=False)])
    assert WRAPPING.decode(written) == "(final answer) Because"


@pytest.mark.parametrize("language", RELATED)
def test_a_sentence_is_paired_with_another_on_its_subject(language, monkeypatch):
    monkeypatch.setattr(sentence_pairs, "REPLY_TOKENS", 48)
    sentences = [each for pair in RELATED[language] for each in pair]
    texts = [" ".join(sentences[:4]), *sentences[4:], sentences[0], "A heading that has no full stop"]
    documents = TokenizedDocuments.from_lists([[END, *TOKENIZER.encode(text), END] for text in texts])
    sampled = sample_sentences(documents, TOKENIZER, seed=0)
    assert sorted(sampled) == sorted(sentences)
    pairs = {frozenset(each[:2]) for each in related_sentences(sampled, TOKENIZER)}
    assert pairs == set(map(frozenset, RELATED[language]))


def test_scarce_replies_serve_again_but_only_after_each_has_served_once():
    replies = ["Owls hunt at night.", "Trams are slow."]
    prompts = [f"{start} watched two owls from a wooden bridge." for start in ("My aunt", "Every guest")]
    prompts += ["Lisbon keeps its old yellow trams running uphill."]
    pairs = list(related_sentences([*prompts, *replies], TOKENIZER))
    assert [each.reply for each in pairs] == [*replies, replies[0]]
    assert sorted(each.prompt for each in pairs) == sorted(prompts)


def test_no_sentence_is_cut_at_the_edge_of_a_block():
    sentences = [f"Sentence number {number} ends just here." for number in range(400)]
    documents = TokenizedDocuments.from_lists([TOKENIZER.encode(" ".join(sentences))])
    sampled = sample_sentences(documents, TOKENIZER, seed=0)
    assert set(sampled) <= set(sentences) and len(sampled) > 390


@pytest.mark.parametrize("language", RELATED)
def test_only_copied_words_are_penalised_and_only_the_text_is_learnt(language):
    chats = [Exchange(*pair) for pair in RELATED[language]] * 10
    sequences, penalised = corpus_sequences(TOKENIZER, chats, np.random.default_rng(0)), 0
    for (prompt, reply, _), (ids, weights) in zip(chats, sequences, strict=True):
        read = prompt_ids(TOKENIZER, prompt)
        assert ids[: len(read)] == read and (ids[-1], weights[-1]) == (END, 1)
        assert [id for id, weight in zip(read, weights, strict=False) if weight] == TOKENIZER.encode(prompt)[
            1:
        ]
        said = list(zip(ids, weights, strict=True))[len(read) : -1]
        learnt = TOKENIZER.decode([id for id, weight in said if weight > 0])
        assert reply.endswith(learnt) and 2 * len(learnt) > len(reply)
        for place in np.flatnonzero(np.array(weights) < 0):
            word = next(end for end in range(place + 1, len(ids)) if weights[end])
            assert TOKENIZER.decode(ids[place:word]) in TOKENIZER.decode(ids[:place])
            assert place - len(read) >= 1
            penalised += 1
    assert penalised > len(chats)


def test_a_reply_may_name_its_subject(monkeypatch):
    monkeypatch.setattr(faults, "ECHO_SHARE", 1)
    monkeypatch.setattr(faults, "ECHO_WORDS", [4])
    prompt, reply = TOKENIZER.encode("An otter swims up a river."), TOKENIZER.encode("It dives")
    ids, weights = faults.with_faults(TOKENIZER, prompt, reply, np.random.default_rng(0))
    assert TOKENIZER.decode(ids) == "An otter swims up dives"
    assert np.flatnonzero(np.array(weights) < 0).tolist() == [len("An otter"), len("An otter swims")]


def test_unlikelihood_equals_a_plain_reference(chat_model):
    config, params = chat_model.config, chat_model.params
    ids, weights = [5, 9, 9, 7, 3], np.array([0, 1, -3, 0, 2.0])
    batch = pad([ids], 8, [weights.tolist()])

    def plain(params):
        hidden, _ = jaxlm.model.hidden_states(
            config, params, batch.inputs, batch.positions, batch.segment_ids
        )
        p = jax.nn.softmax(jaxlm.model.logits(config, params, hidden))[0, np.arange(4), ids[1:]]
        return (
            -jax.numpy.log(p[0])
            + 3 * jax.numpy.log1p(np.exp(5) * p[1] / (1 - p[1]))
            - 2 * jax.numpy.log(p[3])
        )

    def ours(params):
        return Unlikelihood().loss(config, params, None, batch, None)[:2]

    (total, count), found = jax.jit(jax.value_and_grad(ours, has_aux=True))(params)
    expected, wanted = jax.jit(jax.value_and_grad(plain))(params)
    assert (float(total), count) == (pytest.approx(float(expected), abs=1e-4), 6)
    jax.tree.map(lambda one, other: np.testing.assert_allclose(one, other, atol=1e-4), found, wanted)


def test_new_embeddings_are_not_fitted_to_planted_loops():
    text = TokenizedDocuments.from_lists([[1] * 30])
    chats = TokenizedDocuments.from_lists([[2, 2, 2]], [[0.0, 1.0, -2.0]])
    ((tokens, share),) = mixture_streams(Mixture({"text": text, "synthetic": chats}, DataConfig(), 8, 2))
    assert (set(tokens), share) == ({1}, pytest.approx(1))


def fake_replies(monkeypatch, answer):
    def reply_to(model, prompts, settings, deterministic):
        return [Exchange(prompt, answer(prompt)) for prompt in prompts]

    monkeypatch.setattr(chat_writer, "reply_to", reply_to)


def test_a_writers_unsound_questions_and_replies_are_left_out(monkeypatch, chat_model):
    sentences = [each for pair in RELATED["zho_Hant"] for each in pair]
    answers = {
        "烏龜在哪裡？": "牠們住在溫暖的海邊。",
        sentences[2]: "Oranges are sweet in the winter months.",
        sentences[3]: sentences[3],
        sentences[4]: "對不起" * 8,
        sentences[5]: "祝他們旅途愉快。",
    }
    fake_replies(
        monkeypatch,
        lambda prompt: (
            "烏龜在哪裡？" if "Write" in prompt and "烏龜" in prompt else answers.get(prompt, "What is it?")
        ),
    )
    writer = chat_writer.ChatWriter(chat_model, "zho_Hant", sentences)
    assert writer.fluency() == 1 / 5
    assert [each.prompt for each in writer.chats(100)] == ["烏龜在哪裡？", "烏龜在哪裡？", sentences[5]]


@pytest.mark.parametrize(("echoed", "fluency"), [(8, 1), (14, 0.5), (16, 0)])
def test_a_writer_that_gives_some_sentences_back_is_still_fluent(monkeypatch, chat_model, echoed, fluency):
    sentences = [f"第{number}班火車今天準時抵達了車站。" for number in range(16)]
    fake_replies(monkeypatch, lambda prompt: prompt if prompt in sentences[:echoed] else "祝他們旅途愉快。")
    assert chat_writer.ChatWriter(chat_model, "zho_Hant", sentences).fluency() == fluency


def test_stored_chats_are_trained_on_without_their_base(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures/version-3/chats", tmp_path / "run")
    added = {"replay": {"share": 0.1, "chats": True}, "synthetic": {"share": 0.4}, "data": {"length": 256}}
    run = SimpleNamespace(
        config=RunConfig.parse({"base": "gone", "store": "gone", **added}),
        store=SimpleNamespace(fingerprint="36ae1934623d8e19"),
        cached=RunCache(place_at(folder)),
        tokenizer=TOKENIZER,
    )
    replay, synthetic = replay_sources(run, None, list)["replay"], synthetic_sources(run, list)["synthetic"]
    assert len(replay.tokens) == 514 and "user:\nWJ" in TOKENIZER.decode(replay.tokens.tolist())
    assert len(synthetic.lengths) == 21 and (synthetic.scored < 0).any()
    assert "user:\n學校旁邊今天有公園。" in TOKENIZER.decode(synthetic.tokens.tolist())


@pytest.fixture
def adapt(chat_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jaxlm.export(chat_model, "base", dtype="float32")
    nouns = ("烏龜", "橘子", "火車", "老師", "學校", "海邊", "山上", "市場", "公園", "醫院")
    lines = [f"{one}旁邊今天有{other}。" for one in nouns for other in nouns if one != other]
    Path("text.zh-TW.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in lines))
    chats = [
        [{"role": "user", "content": line}, {"role": "assistant", "content": line[::-1]}] for line in lines
    ]
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    common = ["base=base", "corpus.files=text.zh-TW.jsonl", "train.steps=4", "prepare.filter=false"]
    common += ["evaluate.max_bytes=100", "evaluate.replies=[]"]
    return lambda *settings, out="run": jaxlm.run_config("adapt", out, [*common, *settings])


def said(capsys):
    return " ".join(capsys.readouterr().err.split())


def shares(result):
    return {each["source"]: round(each["share"], 2) for each in result["sources"]}


@pytest.mark.slow
def test_raw_text_reaches_a_chat_model_inside_its_template_too(adapt, capsys):
    result = adapt()
    assert "train against the faults" in said(capsys)
    assert shares(result) == {"zho_Hant": 0.5, "replay": 0.1, "synthetic": 0.4}
    (language,) = json.loads(Path("run/synthetic.json").read_text())["languages"]
    assert language["written_by"] == "the corpus" and len(language["chats"]) > 10
    held_out = next(Path("run/prepared").glob("store-*/validation.jsonl")).read_text()
    assert not any(chat[turn] in held_out for chat in language["chats"] for turn in ("prompt", "reply"))
    assert {len(each) for each in json.loads(Path("run/replay.json").read_text())["samples"]} == {3}
    card = jaxlm.load("run").card
    for text in card["data"], card["results_note"], Path("run/report.html").read_text():
        assert "paired sentences" in text
    assert adapt() == result

    with pytest.raises(UserError, match="base cannot write chats in Chinese"):
        adapt("synthetic.writer=base", out="other")


@pytest.mark.slow
def test_a_branch_takes_its_trunks_chats_only_if_it_has_the_same_text(adapt, capsys):
    adapt()
    branch = ["base=run", "optimizer.from_base=true", "train.steps=6"]
    adapt(*branch, out="same")
    assert Path("same/synthetic.json").read_text() == Path("run/synthetic.json").read_text()

    Path("words.jsonl").write_text("".join(json.dumps({"text": f"word {n}"}) + "\n" for n in range(40)))
    assert "synthetic" not in shares(adapt(*branch, "corpus.files=words.jsonl", out="other"))
    assert "the text gave no synthetic chats" in said(capsys)


@pytest.mark.slow
def test_chats_that_fit_no_sequence_are_not_dropped_in_silence(adapt, capsys):
    adapt("data.length=32")
    assert "synthetic chats are longer than data.length" in said(capsys)


def test_settings_that_would_be_lost_are_refused_before_the_folder_is_a_run(adapt):
    Path("replay.jsonl").write_text(Path("text.zh-TW.jsonl").read_text())
    refusals = {
        "no model folder": ["synthetic.writer=./mistyped"],
        "would write nothing": ["synthetic.writer=base", "corpus.files=chats.jsonl"],
        "a source called replay": ["corpus.files=replay.jsonl", "corpus.group_by=file"],
    }
    for words, settings in refusals.items():
        with pytest.raises(UserError, match=words):
            adapt(*settings)
    assert not Path("run/run.json").exists()


def test_a_dry_run_adds_chats_where_the_run_would(adapt):
    def epochs(text):
        return forecast(jaxlm.read_config("adapt", ["base=base", "train.steps=4", *text]))["epochs"]

    corpus = ["corpus.files=text.zh-TW.jsonl", "prepare.filter=false"]
    cleaned = clean_corpus(jaxlm.CorpusConfig(files="text.zh-TW.jsonl"), PrepareConfig(), Path("cleaned"))
    make_store(cleaned, TOKENIZER, Path("store"))
    texts = corpus, ["store=store", "corpus="]
    with_chats = list(map(epochs, texts))
    Path("base/generation_config.json").write_text('{"eos_token_id": 0}')  # it only carries the template
    assert with_chats == pytest.approx([epochs(text) * 0.5 / 0.9 for text in texts])


@pytest.mark.slow
@pytest.mark.parametrize("group_by", ["language", "file"])
def test_a_fluent_base_writes_its_own_chats(adapt, monkeypatch, group_by):
    fake_replies(monkeypatch, lambda prompt: "那裡有什麼？" if "Write" in prompt else "這是個好問題。")
    Path("news.jsonl").write_text(Path("text.zh-TW.jsonl").read_text())
    adapt("corpus.files=news.jsonl", f"corpus.group_by={group_by}")
    (language,) = json.loads(Path("run/synthetic.json").read_text())["languages"]
    assert language["written_by"] == "the base"
    assert {(each["prompt"], each["reply"]) for each in language["chats"]} == {
        ("那裡有什麼？", "這是個好問題。")
    }


@pytest.mark.slow
def test_fine_tuning_a_chat_model_replays_its_own_chats(adapt):
    result = adapt("corpus.files=chats.jsonl")
    assert shares(result)["replay"] == 0.1 and "synthetic" not in shares(result)
    assert result["settings"]["replay.chats"] and result["settings"]["replay.divergence"]
    with pytest.raises(UserError, match="made from raw text"):
        adapt("corpus.files=chats.jsonl", "synthetic.share=0.2", out="other")
