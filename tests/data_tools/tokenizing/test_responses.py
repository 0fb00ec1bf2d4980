"""The ids and the masks of chats, under templates of every kind."""

import re
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_tools.common.errors import Unusable
from data_tools.common.records import Conversation
from data_tools.tokenizing.dialogues import SCORED, DialogueEncoder
from data_tools.tokenizing.responses import render_chat
from data_tools.tokenizing.templates import ChatTemplate, stop_ids
from tests.chats import CALL, TEMPLATES, TOOLS, assistant, chat_tokenizer, user

# Among them are the templates' own words, and texts that begin or end as a generation prompt does.
PIECES = ["a", "assistant", "ASSISTANT:", "user", "<table>", "<t", " ", "\n", "é🙂", '"', "xqq1z", "?", "\\n"]
TEXTS = st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join).filter(str.strip)


@st.composite
def chats(draw):
    messages = [{"role": "system", "content": draw(TEXTS)}] * draw(st.booleans())
    for _ in range(draw(st.integers(1, 3))):
        messages.append(user(draw(TEXTS)))
        for _ in range(draw(st.integers(0, 2))):
            calling = assistant(draw(st.just("") | TEXTS), tool_calls=[CALL] * draw(st.integers(1, 2)))
            messages += [calling, {"role": "tool", "content": draw(TEXTS)}]
        thought, form = draw(TEXTS), draw(st.sampled_from(["none", "inline", "field"]))
        text = f"<think>{thought}</think>" * (form == "inline") + draw(TEXTS)
        messages.append(assistant(text, **{"reasoning_content": thought} if form == "field" else {}))
    messages = messages[: len(messages) - draw(st.integers(0, 2))] if len(messages) > 4 else messages
    turns = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
    scored = draw(st.sets(st.sampled_from(turns), min_size=1) | st.just(turns))
    return Conversation(tuple(messages), tuple(sorted(scored)), {"tools": TOOLS} if draw(st.booleans()) else {})


@cache
def encoding(template):
    tokenizer = chat_tokenizer(template)
    return tokenizer, DialogueEncoder(tokenizer)


@pytest.mark.parametrize("kind", TEMPLATES)
@given(chat=chats())
def test_the_ids_are_the_templates_and_exactly_the_wanted_answers_are_scored(kind, chat):
    tokenizer, encoder = encoding(kind)
    ids, flags, _ = encoder.encode(chat)
    messages = list(chat.messages)
    assert ids.tolist() == tokenizer.apply_chat_template(messages, return_dict=True, **chat.variables)["input_ids"]

    marked = tokenizer.apply_chat_template(messages, chat_template=TEMPLATES[kind], tokenize=False, **chat.variables)
    turns = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
    expected = []
    for n, part in enumerate(re.split("[«»]", marked)):
        expected += [n % 2 == 1 and turns[n // 2] in chat.scored] * len(tokenizer.encode(part))
    assert (flags & SCORED > 0).tolist() == expected


def rendered(template, *messages, **variables):
    turns = tuple(n for n, message in enumerate(messages) if message["role"] == "assistant")
    chat = render_chat(ChatTemplate(chat_tokenizer(template)), Conversation(messages, turns, variables))
    return [chat.text[start:end] for start, end in chat.responses], chat


@pytest.mark.parametrize(
    ("template", "omission"),
    [
        ("moves the system text", "role 'system'"),
        ("moves the system text", "field 'tools'"),
        ("drops earlier reasoning", "reasoning of an earlier turn"),
        ("drops earlier reasoning", "field 'reasoning_content'"),
        ("chatml", "field 'name'"),
    ],
)
def test_what_a_template_leaves_out_is_named(template, omission):
    first = assistant("<think>Look up.</think>Blue.", reasoning_content="Hm.", name="Ada")
    messages = [{"role": "system", "content": "Be brief."}, user("Sky?"), first, user("Grass?"), assistant("Green.")]
    assert any(omission in each for each in rendered(template, *messages, tools=TOOLS)[1].omissions)
    assert not rendered(template, user("Sky?"), assistant("Blue."))[1].omissions


def test_a_call_that_the_template_leaves_out_is_never_taught_as_an_empty_answer():
    with pytest.raises(Unusable, match="leaves out the call of the tool 'tide'"):
        rendered(
            "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}", user("?"), assistant("", tool_calls=[CALL])
        )


def test_a_template_gets_the_types_that_it_takes():
    parts = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}<|im_end|>{% endfor %}"
    assert rendered(parts, user("Hi"), assistant("Hello"))[0] == ["Hello<|im_end|>"]
    strings = (
        "{% for m in messages %}{% if m.content is not string %}{{ m.tool_calls[0].function.name + "
        "m.tool_calls[0].function.arguments }}{% else %}{{ m.content }}{% endif %}<|im_end|>{% endfor %}"
    )
    assert rendered(strings, user("Hi"), assistant("", tool_calls=[CALL]))[0] == ['tide{"port": "Oban"}<|im_end|>']


def test_where_turns_have_no_ending_the_next_role_stops_an_answer_and_the_last_gets_an_eos():
    roles = "{% for m in messages %}{{ '[INST]' if m.role == 'user' else '[/INST]' }}{{ m.content }}{% endfor %}"
    template = roles + "{{ '[/INST]' if add_generation_prompt }}"
    answers, chat = rendered(template, user("a"), assistant("b"), user("c"), assistant("d"))
    assert (answers, chat.lacks_ending) == (["b[INST]", "d"], True)


def test_a_result_inside_the_assistants_turn_is_not_scored():
    template = (
        "{% for m in messages if m.role != 'tool' %}{% if m.tool_calls %}{{ m.tool_calls[0].function.name }}"
        "{{ m.tool_calls[0].function.arguments.values() | join }}<|call|>{% if messages[-1].role == 'tool' %}"
        "{{ messages[-1].content }}|{{ m.content }}<|im_end|>{% endif %}{% else %}{{ m.content }}<|im_end|>{% endif %}"
        "{% endfor %}"
    )
    answers, _ = rendered(
        template, user("?"), assistant("High.", tool_calls=[CALL]), {"role": "tool", "content": "3 m"}
    )
    assert answers == ["tideOban<|call|>", "High.<|im_end|>"]


def test_a_templates_own_generation_blocks_are_followed():
    template = TEMPLATES["chatml"].replace(
        "{{ m.content }}{% for c", "{% generation %}{{ m.content }}{% endgeneration %}{% for c"
    )
    assert rendered(template, user("Hi"), assistant("Hello", reasoning_content="Hm."))[0] == ["Hello"]


def test_a_long_chat_is_rendered_no_more_often_than_a_short_one(monkeypatch):
    template, counts = ChatTemplate(chat_tokenizer()), []
    render_chat(template, Conversation((user("a"), assistant("b")), (1,)))
    render = template.render
    monkeypatch.setattr(template, "render", lambda *arguments: counts.append(1) or render(*arguments))
    render_chat(template, Conversation((user("a"), assistant("b")) * 200, tuple(range(1, 400, 2))))
    assert len(counts) == 3


@pytest.mark.parametrize(
    ("template", "stops"),
    [
        (None, []),
        ("chatml", ["<|im_end|>"]),
        ("appends an EOS to the chat", ["<|im_end|>"]),
        ("ends the last turn and a call otherwise", ["<|im_end|>", "<|call|>"]),
    ],
)
def test_the_tokens_that_end_a_turn_stop_generation(template, stops):
    tokenizer = chat_tokenizer(template)
    assert tokenizer.convert_ids_to_tokens(stop_ids(tokenizer)) == ["<|endoftext|>", *stops]
