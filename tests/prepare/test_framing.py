"""All conversations of a corpus have one layout, which the trained model is then prompted in."""

import numpy as np
import pytest

from jaxlm.errors import UserError
from jaxlm.prepare import PrepareConfig
from jaxlm.prepare.framing import with_trained_layout
from jaxlm.tokenizers.chat import chat_prompt
from jaxlm.tokenizers.chat_setup import with_template

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
ASK, GOOD = {"role": "user", "content": "Sky?"}, {"role": "assistant", "content": "blue"}
AS_TEXT = {"prompt": "Sky?", "response": "blue"}, {"prompt": "Sky?", "chosen": "blue", "rejected": "red"}
AS_TURNS = {"messages": [ASK, GOOD]}, {"prompt": [ASK], "chosen": [GOOD], "rejected": "red"}
BARE = "<|startoftext|>Sky?blue<|endoftext|>"
PLAIN = "<|startoftext|>user:\nSky?<|endoftext|>assistant:\nblue<|endoftext|>"
TEMPLATED = "<|im_start|>user\nSky?<|im_end|><|im_start|>assistant\nblue<|im_end|>"


@pytest.fixture(scope="module")
def chatml(tokenizer):
    converted = tokenizer.to_hugging_face()
    converted.pipeline.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return with_template(converted, CHATML)


def sequences(store):
    rows = (np.split(each.tokens, each.offsets[1:-1]) for each in store.train.values())
    return [ids.tolist() for own in rows for ids in own]


@pytest.mark.parametrize(
    ("records", "has_template", "uses_template", "expected"),
    [
        (AS_TEXT, False, True, BARE),
        (AS_TEXT, True, False, BARE),
        (AS_TEXT, True, True, TEMPLATED),
        (AS_TURNS, False, True, PLAIN),
        (AS_TURNS, True, False, TEMPLATED),
    ],
)
def test_fine_tuning_preferences_and_chat_share_a_layout(
    store_of, tokenizer, chatml, records, has_template, uses_template, expected
):
    base = chatml if has_template else tokenizer
    tuned_on, preferred = (store_of([each], base, chat_template=uses_template) for each in records)
    (ids,) = sequences(tuned_on)
    assert base.decode(ids) == expected
    assert sequences(preferred)[0] == ids

    for store in tuned_on, preferred:
        trained = with_trained_layout(base, PrepareConfig(chat_template=uses_template), store.has_chats)
        assert chat_prompt(trained, [ASK]) == ids[: -len("blue") - 1]
    for pair in AS_TEXT[1], AS_TURNS[1]:  # the trained model as the base, with pairs of either form
        assert sequences(store_of([pair], trained))[0] == ids


def test_prompts_among_chats_are_laid_out_as_the_chats_are(store_of, tokenizer):
    with_system = {"system": "Be brief.", "prompt": "Grass?", "response": "green"}
    assert PLAIN in map(tokenizer.decode, sequences(store_of([AS_TEXT[0], with_system])))


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (TEMPLATED, r"<\|im_start\|>.*messages"),
        ("\n<|im_start|>system\nBe brief.<|im_end|>\n" + TEMPLATED, "messages"),
        ("<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\nSky?<|eot_id|>", "start_header_id"),
        ("[INST] Is the sky blue? [/INST] It is.", "INST"),
        ({"prompt": TEMPLATED[:-14], "completion": "blue"}, "line 2: .*messages"),
        ({"prompt": TEMPLATED[:-14], "chosen": "blue", "rejected": "red"}, "line 2: .*messages"),
        ("A cat.\n<|endoftext|>\nSome dogs ran.<|endoftext|>\nThe end.\n<|endoftext|>\n", "Split it there"),
    ],
)
def test_text_that_is_already_laid_out_is_refused_with_the_remedy(store_of, chatml, record, cause):
    records = [AS_TEXT["chosen" in record], record]
    with pytest.raises(UserError, match=cause):
        store_of(records, chatml, filter=False)
    assert store_of(records, chatml, filter=False, skip_malformed=True).report["dropped"] == {"malformed": 1}


@pytest.mark.parametrize(
    "text", [f"ChatML looks like this: {TEMPLATED}", "<|im_end|> ends a turn, and <|endoftext|>\na document."]
)
def test_text_that_mentions_control_tokens_stays_text(store_of, chatml, text):
    assert sequences(store_of([text], chatml, filter=False)) == [[256, *text.encode(), 257]]
