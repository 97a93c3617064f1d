import pytest

from jaxlm.corpus import CorpusConfig
from jaxlm.prepare import PrepareConfig, prepare, prepare_share, shards

MENU = "Home\nNews\nAbout us"
BANNER = "We use cookies to give you the best experience of this site."


def pages(texts, site="a.example"):
    return [{"text": text, "url": f"https://{site}/{number}"} for number, text in enumerate(texts)]


@pytest.fixture
def bodies(prose):
    return [f"{one.strip()}\n\n{other.strip()}" for one, other in zip(prose[:40], prose[40:], strict=False)]


@pytest.fixture
def stored(store_of, texts_of):
    return lambda records, **settings: texts_of(store_of(records, **settings).train["und"])


def test_a_sites_menus_banners_and_counters_go(store_of, texts_of, bodies):
    framed = [f"{MENU}\n\n{body}\nViews: {37 * n}\n{BANNER}" for n, body in enumerate(bodies)]
    store = store_of(pages([*framed, f"{MENU}\n{BANNER}"]))
    assert texts_of(store.train["und"]) == bodies
    assert store.report["dropped"] == {"boilerplate": 1}
    assert store.report["edited"]["boilerplate"]["bytes"] == len("".join(framed)) - len("".join(bodies))


def test_sentences_that_differ_in_their_figures_stay(stored, bodies):
    texts = [f"{body}\n{2010 + n} 年產量為 {3702 + n} 公噸。" for n, body in enumerate(bodies[:9])]
    assert stored(pages(texts)) == texts


def test_one_sites_boilerplate_may_be_anothers_text(stored, bodies):
    records = pages(f"{BANNER}\n{body}" for body in bodies[:5])
    others = [f"{BANNER}\n{bodies[5]}", *bodies[6:]]
    assert stored(records + pages(others, "b.example")) == bodies[:5] + others


def test_without_addresses_only_long_blocks_go(stored, bodies):
    labelled = [f"{body}\nAnswer: {'AB'[n % 2]}" for n, body in enumerate(bodies)]
    assert stored([f"{BANNER}\n{text}" for text in labelled]) == labelled


def test_headings_speakers_and_code_stay(stored, bodies, prose):
    headed = [body.replace("\n\n", "\nHistory\n") for body in bodies[:15]] + bodies[15:]
    assert stored(pages(headed)) == headed
    spoken = [
        "\n".join(f"The Chair of the Standing Committee on Finance:\n{line}" for line in prose[n::40])
        for n in range(40)
    ]
    assert stored(pages(spoken)) == spoken
    code = [f"from collections.abc import Iterable, Sequence\ndef f():\n    '{text}'" for text in prose[:40]]
    assert stored(code) == code


def test_versions_of_one_article_are_not_boilerplate(stored, prose):
    article = "\n".join(prose[:8])
    versions = [f"{article}\nEdited by {text[:60]}" for text in prose[10:40]]
    assert stored(pages(versions)) == versions[:1]


def test_jobs_that_each_see_too_few_pages_join_to_the_same_store(
    corpus_of, bodies, tokenizer, texts_of, tmp_path, monkeypatch
):
    monkeypatch.setattr(shards, "PART_CHARACTERS", 1000)
    records = pages(f"{BANNER}\n{body}" for body in bodies[:9])
    corpus = CorpusConfig(
        files=[corpus_of(records[3 * n : 3 * n + 3], f"{n}.jsonl").files[0] for n in range(3)]
    )
    config = PrepareConfig(validation_fraction=0, skip="language")
    for job in range(3):
        prepare_share(corpus, config, tokenizer, tmp_path / "store", job, 3, 1)
    assert texts_of(prepare(corpus, config, tokenizer, tmp_path / "store", 1).train["und"]) == bodies[:9]
