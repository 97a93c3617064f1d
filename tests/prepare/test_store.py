import copy
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

from jaxlm.corpus import CorpusConfig
from jaxlm.errors import UserError
from jaxlm.prepare import PrepareConfig, open_store, prepare
from jaxlm.tokenizers import ChatConfig, load_tokenizer, with_chat

CHAT = [
    {"role": role, "content": content}
    for turn in "123"
    for role, content in [("user", f"question {turn}"), ("assistant", f"answer {turn}")]
]


def like(tokenizer, **changes):
    other = copy.copy(tokenizer)
    other.__class__ = type("Changed", (type(tokenizer),), changes)
    return other


def rows(documents):
    return [row.tolist() for row in np.split(documents.tokens, documents.offsets[1:-1])]


def test_a_document_is_its_text_between_a_start_and_an_end(store_of, tokenizer):
    spelt = tokenizer.decode([tokenizer.eos_id])
    documents = store_of(["貓", spelt]).train["und"]
    assert rows(documents) == [[tokenizer.bos_id, *text.encode(), tokenizer.eos_id] for text in ("貓", spelt)]
    assert documents.scored is None


def test_ids_past_sixteen_bits_come_back_unchanged(store_of, tokenizer):
    ids = [65535, 65536, 199999]
    wide = like(tokenizer, vocab_size=200_000, encode_batch=lambda self, texts: [ids for _ in texts])
    assert rows(store_of(["cat"], wide).train["und"])[0][1:-1] == ids


@pytest.mark.parametrize("change", [{"fingerprint": "other"}, {"eos_id": 0}, {"chat_template": "{{ 1 }}"}])
def test_another_tokenizer_of_the_same_size_is_refused(store_of, tokenizer, change):
    with pytest.raises(UserError, match="another tokenizer"):
        open_store(store_of(["cat"]).folder, like(tokenizer, **change))


def test_a_store_that_is_cut_short_is_refused(store_of, tokenizer):
    folder = store_of(["cat"]).folder
    (folder / "tokens.bin").write_bytes(b"ca")
    with pytest.raises(UserError, match="cut short"):
        open_store(folder, tokenizer)


@pytest.mark.parametrize(
    "name", ["tokens.bin", "lengths.bin", "scored.bin", "validation.jsonl", "store.json"]
)
def test_any_flipped_bit_is_noticed(store_of, prose, tokenizer, name):
    store = store_of([*prose[:9], {"messages": CHAT}], validation_fraction=0.3)
    path, draw = store.folder / name, random.Random(0)
    sound = path.read_bytes()
    checksum_key = sound.find(b'"record_checksum"')  # misspelling it leaves the content whole
    for _ in range(30):
        place = draw.randrange(checksum_key if name == "store.json" else len(sound))
        path.write_bytes(sound[:place] + bytes([sound[place] ^ 1 << draw.randrange(8)]) + sound[place + 1 :])
        with pytest.raises(UserError):
            open_store(store.folder, tokenizer)


def test_a_store_of_version_1_opens_unchanged_and_is_checked(tmp_path):
    released = Path(__file__).parents[1] / "fixtures/b4469f6"
    folder, tokenizer = (
        shutil.copytree(released / "store", tmp_path / "store"),
        load_tokenizer(released / "tokenizers/bpe"),
    )
    store = prepare(CorpusConfig(files=released / "text.jsonl"), PrepareConfig(), tokenizer, folder)
    assert store.fingerprint == json.loads((released / "store/store.json").read_text())["fingerprint"]
    assert (
        sum(len(each.tokens) for each in [*store.train.values(), *store.validation.values()])
        == store.report["tokens"]
    )
    tokens = np.memmap(folder / "tokens.bin", "u1")
    tokens[10] ^= 1
    tokens.flush()
    with pytest.raises(UserError, match="checksum differs"):
        open_store(folder, tokenizer)


def test_the_kept_example_of_version_2_opens(tokenizer, texts_of):
    store = open_store(Path(__file__).parent / "store_2", tokenizer)
    assert (texts_of(store.train["und"]), store.validation_texts("und")) == (["貓"], ["cat"])


def test_a_prompt_is_read_and_its_response_scored(store_of, corpus_of, tokenizer):
    corpus = corpus_of([{"q": "1+1=", "a": "2"}], prompt_field="q", response_field="a")
    documents = store_of(corpus).train["und"]
    assert rows(documents) == [[tokenizer.bos_id, *b"1+1=2", tokenizer.eos_id]]
    assert documents.tokens[documents.scored].tolist() == [*b"2", tokenizer.eos_id]


def test_a_chat_is_one_document_that_scores_replies_and_their_ends(store_of, tokenizer):
    documents = store_of([{"messages": CHAT}, "prose"]).train["und"]
    (chat, prose), end = rows(documents), tokenizer.eos_id
    replies = [id for turn in "123" for id in [*f"answer {turn}".encode(), end]]
    assert documents.tokens[documents.scored].tolist() == replies + prose
    assert chat.count(tokenizer.bos_id) == 1


def test_a_stored_chat_has_the_ids_of_transformers(store_of, hub, transformers):
    name = hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    peer = transformers.AutoTokenizer.from_pretrained(name)
    pair = {"prompt": "question 1", "response": "answer 1"}
    documents = store_of([{"messages": CHAT}, pair], load_tokenizer(name)).train["und"]
    assert rows(documents) == [peer.apply_chat_template(each, return_dict=False) for each in (CHAT, CHAT[:2])]
    scored = peer.decode(documents.tokens[documents.scored].tolist())
    assert scored == "".join(f"answer {turn}<|im_end|>" for turn in "1231")


@pytest.mark.parametrize("record", [{"prompt": "why?", "response": " "}, {"messages": CHAT[:1]}])
def test_a_data_set_with_nothing_to_score_is_refused(store_of, record):
    with pytest.raises(UserError, match="nothing to score"):
        store_of([record])
    assert store_of([record, {"messages": CHAT}]).report["dropped"] == {"nothing_to_score": 1}


def preference(question):
    return {"prompt": question, "chosen": "Yes.", "rejected": "Nope."}


def test_preferences_are_stored_as_pairs_and_never_among_other_text(store_of, tokenizer):
    documents = store_of(
        [preference("one?"), preference("two?"), preference("one?") | {"rejected": "Hm."}]
    ).train["und"]
    replies = tokenizer.decode(documents.tokens[documents.scored].tolist()).split(
        tokenizer.decode([tokenizer.eos_id])
    )
    assert documents.paired and len(documents.lengths) == 6
    assert replies == ["Yes.", "Nope.", "Yes.", "Nope.", "Yes.", "Hm.", ""]
    with pytest.raises(UserError, match="line 2 has not"):
        store_of([preference("one?"), "cat"])


def test_a_chat_that_the_template_refuses_is_malformed(store_of, tokenizer, tmp_path):
    (template := tmp_path / "strict.jinja").write_text(
        "{% for turn in messages %}{% if '!' in turn.content %}{{ raise_exception('hush') }}{% endif %}"
        "{{ turn.role }}: {{ turn.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    strict = with_chat(tokenizer, ChatConfig(template=str(template)))
    records = [{"messages": CHAT}, {"messages": [{"role": "user", "content": "Hey!"}, *CHAT[1:]]}]
    with pytest.raises(UserError, match=r"line 2: .*hush"):
        store_of(records, strict)
    store = store_of(records, strict, skip_malformed=True)
    assert store.has_chats and store.report["dropped"] == {"malformed": 1}
    assert [example["line"] for example in store.report["examples"]] == [2]
