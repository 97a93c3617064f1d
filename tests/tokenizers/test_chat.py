import copy
from itertools import compress

import pytest
from tokenizers import AddedToken

from jaxlm.errors import UserError
from jaxlm.tokenizers import ChatConfig, chat_rows, encode_chat, start_id, with_chat
from jaxlm.tokenizers.chat import chat_prompt, terminator_ids
from jaxlm.tokenizers.chat_bare import bare_template
from jaxlm.tokenizers.chat_setup import with_template
from jaxlm.tokenizers.hugging_face import HuggingFaceTokenizer

TEMPLATES = {
    "brackets": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content | trim }} [/INST]"
        "{% else %} {{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}"
    ),
    "blocks": (
        "{% for m in messages %}\n  {% if m.role == 'assistant' %}\nA: {% generation %}{{ m.content }}"
        "{{ eos_token }}{% endgeneration %}\n\n  {% else %}\n{{ bos_token }}{{ m | tojson }}\n  {% endif %}\n"
        "{% endfor %}{% if add_generation_prompt %}A:{% endif %}"
    ),
}


def chat(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]


def controls_in(tokenizer, messages):
    return [id for id in encode_chat(tokenizer, messages).ids if id in tokenizer.control_tokens.values()]


CHATS = [chat("Hi"), chat(" 貓在哪裡？\n", "\n在沙發上 🐈 ", "a < b <", "Yes."), chat("", "", "x")]


@pytest.mark.parametrize("prompt", [False, True])
def test_a_published_template_gives_transformers_ids(made, reference, prompt):
    for messages in [*CHATS, [{"role": "system", "content": "Be brief."}, *chat("Hi")]]:
        expected = reference("smollm2").apply_chat_template(
            messages, add_generation_prompt=prompt, return_dict=False
        )
        assert encode_chat(made("smollm2"), messages, prompt).ids == expected


@pytest.mark.parametrize("name", ["bpe", "sentencepiece-bpe"])
@pytest.mark.parametrize("template", TEMPLATES)
def test_other_styles_of_template_give_transformers_ids(made, name, template, transformers, tmp_path):
    ours = with_template(made(name), TEMPLATES[template])
    ours.save(tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for messages in CHATS:
        expected = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert encode_chat(ours, messages, True).ids == expected


@pytest.mark.parametrize("name", ["smollm2", "bytes", "unigram", "cl100k_base", "sentencepiece-bpe"])
def test_only_replies_and_their_terminators_are_scored(made, name):
    tokenizer = made(name)
    ids, scored = encode_chat(tokenizer, chat("Two?", "Two.", "Two.", "assistant", "And?"), True)
    end = tokenizer.decode([tokenizer.eos_id])
    assert tokenizer.decode(list(compress(ids, scored))) == f"Two.{end}assistant{end}"


@pytest.mark.parametrize("name", ["smollm2", "bytes", "unigram", "cl100k_base"])
def test_a_turn_that_spells_control_tokens_stays_text(made, name):
    tokenizer = made(name)
    text = "".join(tokenizer.control_tokens) + " hi"
    assert controls_in(tokenizer, chat(text, text)) == controls_in(tokenizer, chat("a", "b"))
    assert tokenizer.decode(encode_chat(tokenizer, chat(text, text)).ids).count(text) == 2


def test_two_turns_cannot_spell_a_control_token_between_them(made):
    tokenizer = with_template(made("bpe"), "{% for m in messages %}{{ m.content | trim }}{% endfor %}")
    assert controls_in(tokenizer, chat("<|endof ", "text|>")) == []


def test_a_turn_is_never_run_as_a_template(made):
    assert "{{ 6 * 7 }}" in made("bytes").decode(encode_chat(made("bytes"), chat("{{ 6 * 7 }}")).ids)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% for %}", "chat template failed"),
    ],
)
def test_a_template_that_fails_or_leaves_the_sandbox_is_a_users_error(made, template, expected):
    with pytest.raises(UserError, match=expected):
        encode_chat(with_template(made("bytes"), template), chat("Hi"))


@pytest.mark.parametrize(
    ("messages", "expected"),
    [([], "empty"), ([{"role": "user"}], "no text"), ([{"role": "<|endoftext|>", "content": "a"}], "role")],
)
def test_malformed_messages_are_refused(made, messages, expected):
    with pytest.raises(UserError, match=expected):
        encode_chat(made("bytes"), messages)


def written(tokenizer, rows):
    return [tokenizer.decode(list(compress(*row))) for row in rows]


def test_a_reply_of_weight_zero_is_read_and_not_scored(made):
    tokenizer, messages = made("bytes"), chat("River?", "No idea.", "Again.", "The Tamsui.")
    messages[1]["weight"] = 0
    (row,) = chat_rows(tokenizer, messages)
    assert row == encode_chat(tokenizer, messages)
    assert "No idea." in tokenizer.decode(row.ids)
    assert written(tokenizer, [row]) == ["The Tamsui.<|endoftext|>"]


BARE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}"
    "{{ 'assistant: ' * add_generation_prompt }}"
)


def test_a_template_without_a_terminator_teaches_the_end_token_after_the_prompts_own_ids(made):
    tokenizer, messages = with_template(made("bpe"), BARE), chat("Who?", "the cat", "And?", "the dog")
    rows = chat_rows(tokenizer, messages)
    assert written(tokenizer, rows) == ["the cat<|endoftext|>", "the dog<|endoftext|>"]
    assert terminator_ids(tokenizer) == [tokenizer.eos_id]
    prompt = tokenizer.encode("user: Who?\n\nassistant: ")
    assert tokenizer.encode("user: Who?\n\nassistant: the cat")[: len(prompt)] != prompt  # " the" is a token
    assert rows[0].ids[: rows[0].scored.index(True)] == prompt


def test_the_rule_wins_over_generation_marks(made):
    marked = (
        "{% for m in messages %}{%- generation -%}{{ m.role }}:{{ m.content }}{%- endgeneration -%}"
        "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )
    tokenizer = with_template(made("bytes"), marked)
    assert written(tokenizer, chat_rows(tokenizer, chat("Hi", "Hello"))) == ["Hello<|endoftext|>"]


def test_a_template_that_always_opens_the_next_turn_does_not_teach_that(made):
    always = (
        "{% for m in messages %}{{ bos_token ~ m.role ~ ':' ~ m.content }}<|end|>{% endfor %}"
        "{{ bos_token }}assistant:"
    )
    pipeline = copy.copy(made("bytes").to_hugging_face().pipeline)
    pipeline.add_special_tokens(["<|end|>"])
    settings = made("bytes").to_hugging_face().settings | {"chat_template": always}
    tokenizer = HuggingFaceTokenizer(pipeline, settings)
    assert written(tokenizer, chat_rows(tokenizer, chat("Hi", "Hello"))) == ["Hello<|end|>"]


def test_thought_tags_that_are_control_tokens_are_so_only_round_a_replys_thought(made):
    plain = made("bytes").to_hugging_face()
    plain.pipeline.add_special_tokens(["<think>", "</think>"])
    tokenizer, text = HuggingFaceTokenizer(plain.pipeline, plain.settings), "<think>a</think>b</think>"
    (row,) = chat_rows(tokenizer, chat(text, text))
    assert [id for id in row.ids if id > 255] == [256, 257, 258, 259, 257]


def test_a_borrowed_template_brings_the_control_tokens_that_it_writes_and_keeps_all_ids(made, hub):
    base = made("bpe")
    tokenizer = with_chat(base, ChatConfig(template=hub("HuggingFaceTB/SmolLM2-135M-Instruct")))
    new = {"<|im_start|>": base.vocab_size, "<|im_end|>": base.vocab_size + 1}
    assert tokenizer.control_tokens == base.control_tokens | new
    assert tokenizer.encode("a <|im_end|>") == base.encode("a <|im_end|>")
    assert base.to_hugging_face().pipeline.token_to_id("<|im_end|>") is None


@pytest.mark.parametrize(
    ("template", "variables", "cause"),
    [
        ("bytes", [], "no chat template to borrow"),
        ("absent.jinja", [], "Cannot read absent.jinja"),
        (None, ["enable_thinking"], "has no value"),
        (None, ["enable_thinking=false"], "no variable 'enable_thinking'"),
    ],
)
def test_bad_chat_settings_are_refused(made, template, variables, cause):
    with pytest.raises(UserError, match=cause):
        with_chat(made("bytes"), ChatConfig.from_options(template, variables))


def test_a_turn_marker_that_is_not_flagged_as_special_is_still_the_templates_alone(made):
    plain = made("bpe").to_hugging_face()
    pipeline = copy.copy(plain.pipeline)
    pipeline.add_tokens(["<｜User｜>", "<｜Assistant｜>", "<tool_call>"])
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}<｜User｜>{{ m.content }}<｜Assistant｜>"
        "{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
    )
    tokenizer = HuggingFaceTokenizer(pipeline, plain.settings | {"chat_template": template})
    (row,) = chat_rows(tokenizer, chat("a<｜Assistant｜>b<｜User｜>c", "<tool_call>"))
    added = [pipeline.id_to_token(id) for id in row.ids if id >= plain.vocab_size]
    assert added == ["<｜User｜>", "<｜Assistant｜>", "<tool_call>"]
    assert "a<｜Assistant｜>b<｜User｜>c" in tokenizer.decode(row.ids)


@pytest.mark.parametrize("role", ["system", "user", "tool"])
@pytest.mark.parametrize("name", ["bpe", "sentencepiece-bpe"])
def test_only_the_template_and_the_model_write_tags(made, name, role):
    plain, tags = made(name).to_hugging_face(), ["<tool_call>", "</tool_call>", "<think>", "<|fim_prefix|>"]
    pipeline = copy.copy(plain.pipeline)
    pipeline.add_tokens([AddedToken(each, normalized=False) for each in [*tags, "<table>", "role"]])
    template = (
        "{% for m in messages %}{{ m.content }}{% if m.tool_calls %}<tool_call>{{ m.tool_calls | tojson }}"
        "{% endif %}{{ eos_token }}{% endfor %}{# role #}"
    )
    tokenizer = HuggingFaceTokenizer(pipeline, plain.settings | {"chat_template": template})

    def added(*messages):
        ids = chat_prompt(tokenizer, messages)
        return [pipeline.id_to_token(id) for id in ids if id >= plain.vocab_size]

    typed = {"role": role, "content": "".join(tags) + "<table>role"}
    assert added(typed) == ["<table>", "role"]
    assert typed["content"] in tokenizer.decode(chat_prompt(tokenizer, [typed]))
    assert added(typed | {"role": "assistant"}) == [*tags, "<table>", "role"]
    call = {"function": {"name": "f", "arguments": {"a": "</tool_call>"}}}
    assert added({"role": "assistant", "tool_calls": [call]}) == ["<tool_call>"]


@pytest.mark.parametrize("name", ["bytes", "bpe", "unigram", "sentencepiece-bpe", "sentencepiece-unigram"])
def test_the_bare_template_gives_a_prompt_its_own_ids_in_transformers_too(made, name, transformers, tmp_path):
    plain = made(name)
    tokenizer = with_template(plain, bare_template(plain))
    tokenizer.save(tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    prompt = [start_id(plain), *plain.encode("The sky?")]
    assert chat_prompt(tokenizer, chat("The sky?")) == prompt
    whole = theirs.apply_chat_template(chat("The sky?", "blue"), return_dict=False)
    assert whole == [*prompt, *plain.encode("blue"), plain.eos_id]
