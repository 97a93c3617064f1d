"""What an exported card says of its weights and their history."""

import json
from dataclasses import asdict, replace
from html import unescape

import jax
import jax.numpy as jnp
import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import jaxlm
from jaxlm.corpus import load_parallel
from jaxlm.hub import export, load_pretrained
from jaxlm.hub.card import Stage, bind_card, card_text, merged_card, next_card, read_card
from jaxlm.intervals import Items
from jaxlm.run.model_card import _row

PUBLISHED = {"base": "org/base", "license": "mit", "lineage": [{"name": "org/base"}]}
RESULTS = {"results": [{"On": "news", "Before": "2.000", "After": "1.234"}]}


def trained(base, name, data="text.jsonl"):
    return next_card(base, Stage(name=name, training="9 steps", data=data)) | RESULTS


def text_of(model, **changes):
    return card_text(replace(model, **changes), "out", "Llama")


def test_scores_go_only_with_the_weights_that_earned_them(tiny):
    model = bind_card(replace(tiny(), card=trained(PUBLISHED, "first")))
    rounded = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), model.params)
    assert "1.234" in text_of(model) and "1.234" in text_of(model, params=rounded)
    nudged = model.params | {"embedding": model.params["embedding"].at[3, 0].multiply(1 + 1e-6)}
    changed = text_of(model, params=nudged)
    assert "1.234" not in changed and "**Base:** first" in changed and "changed in Python" in changed


def test_a_merge_names_its_parents_and_has_no_scores(tiny):
    cards = [trained(PUBLISHED, name, f"{name}.jsonl") for name in ("one", "two")]
    text = text_of(tiny(), card=merged_card(cards, "an average"))
    assert all(fact in text for fact in ("**Base:** one, two", "one.jsonl", "two.jsonl", "license: mit"))
    assert "1.234" not in text and text.count("\n| org/base |") == 1
    other = {"base": "org/other"}
    both = ModelCard(text_of(tiny(), card=merged_card([cards[0], other], "an average")))
    assert sorted(both.data.base_model) == ["org/base", "org/other"]
    assert "license" not in merged_card([cards[0], cards[1] | {"license": "other"}], "an average")


def test_a_lineage_survives_an_export(tiny, tmp_path):
    export(replace(tiny(), card=trained(PUBLISHED, "run", "turkish.jsonl")), tmp_path / "first")
    loaded = load_pretrained(tmp_path / "first")
    assert "1.234" not in text_of(loaded)
    card = ModelCard(text_of(loaded, card=trained(loaded.card, "second", "chats.jsonl")))
    assert (
        card.data.base_model == "org/base"
        and "**Base:** first" in card.text
        and "Before is first" in card.text
    )
    assert (
        "| first | org/base | 9 steps | turkish.jsonl |\n| out | first | 9 steps | chats.jsonl |" in card.text
    )


@pytest.mark.parametrize("stated", ["7", "[3]", "[{name: [a]}]", "[]"])
def test_a_broken_lineage_is_ignored(tmp_path, stated):
    (tmp_path / "README.md").write_text(f"---\njaxlm_lineage: {stated}\n---\n")
    assert read_card(tmp_path, tmp_path)["lineage"] == [{"name": tmp_path.name}]


def test_users_text_stays_text_in_markdown(tiny, tmp_path):
    name = "<img src=x> [a](b) ![c](d) `e` *f* __g__ ~~h~~ &copy; $i$ | j \\ 貓 #"
    model = replace(tiny(), card=trained(trained(PUBLISHED, name, name), "second", name))
    text = card_text(model, name, "Llama")
    html = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(text)
    assert not any(tag in html for tag in ("<img", "<a ", "<em>", "<s>"))
    assert unescape(html).count(name) == 9
    (tmp_path / "README.md").write_text(text, encoding="utf-8")
    assert read_card(tmp_path, tmp_path)["lineage"][1]["data"] == name


@pytest.mark.slow
def test_two_stages_and_two_test_files_of_one_name(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export(tiny(), "published")
    for language, lines in load_parallel("sample", ["en", "tr"]).lines.items():
        (tmp_path / language).mkdir()
        for name, part in ("train", lines[12:]), ("test", lines[:12]):
            records = "".join(json.dumps({"text": line}) + "\n" for line in part)
            (tmp_path / language / f"{name}.jsonl").write_text(records)
    tests = json.dumps([str(tmp_path / language / "test.jsonl") for language in ("eng_Latn", "tur_Latn")])
    common = [f"evaluate.files={tests}", "train.steps=2", "data.length=32", "replay.share=0"]
    first = jaxlm.run_config("adapt", "one", [*common, "base=published", "corpus.files=tur_Latn/train.jsonl"])
    jaxlm.run_config("adapt", "two", [*common, "base=one", "corpus.files=eng_Latn/train.jsonl"])

    model = jaxlm.load("two", dtype="bfloat16")
    export(model, "out")
    text = (tmp_path / "out/README.md").read_text()
    assert "**Base:** one" in text and "| one | published |" in text and str(tmp_path) not in text
    for row in (row for row in first["scores"] if row["corpus"].endswith("test.jsonl")):
        (line,) = (line for line in text.splitlines() if row["corpus"][-19:] in line)
        assert f"| bits per byte | {row['bits_per_byte']:.3f} |" in line
    assert "Measured" not in text_of(model, params=jax.tree.map(lambda leaf: leaf * 2, model.params))


@pytest.mark.parametrize(("bits", "verdict"), [(1.0, "trained on"), (3.0, "worse")])
def test_on_text_that_was_trained_on_a_card_shows_a_loss_but_no_gain(bits, verdict):
    before, after = (
        {
            "value": each,
            "trained_on": 1.0,
            "items": asdict(Items([each] * 12, [1] * 12, higher_is_better=False)),
        }
        for each in (2.0, bits)
    )
    cells = _row("news", "bits per byte", after, before)
    assert (cells["Verdict"], cells["Caution"]) == (verdict, "overlaps the training text")
