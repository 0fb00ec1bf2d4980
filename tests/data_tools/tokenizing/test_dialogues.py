import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from data_tools.common.errors import InputError
from data_tools.common.records import Chat, Message, Pair
from data_tools.tokenizing.dialogues import SCORED, STARTS_DOCUMENT, DialogueEncoder
from data_tools.tokenizing.tokenizer import load_tokenizer

TURNS = "{% for m in messages %}<|{{ m.role }}|>\nTHINK{{ m.content | trim }}<|endoftext|>{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
PLAIN = TURNS.replace("THINK", "") + PROMPT
LAST_TURN_DIFFERS = TURNS.replace("THINK", "{% if loop.last and m.role == 'assistant' %}hm {% endif %}") + PROMPT
CHAT = Chat(tuple(map(Message, ["user", "assistant"] * 2, ["assistant?", "a ", "And 2 + 2?", "It is 4."])))


def gpt2(template=None):
    tokenizer = load_tokenizer("openai-community/gpt2")
    tokenizer.chat_template = template
    return tokenizer


def scored_text(tokenizer, dialogue):
    return tokenizer.decode(dialogue.ids[dialogue.flags & SCORED > 0])


@pytest.mark.parametrize(("template", "last"), [(PLAIN, "It is 4."), (LAST_TURN_DIFFERS, "hm It is 4.")])
def test_a_chat_has_the_templates_ids_and_only_its_responses_are_scored(template, last):
    tokenizer = gpt2(template)
    dialogue = DialogueEncoder(tokenizer).encode(CHAT)
    text = tokenizer.apply_chat_template([message._asdict() for message in CHAT.messages], tokenize=False)
    assert dialogue.ids.tolist() == tokenizer.encode(text)
    assert scored_text(tokenizer, dialogue) == f"a<|endoftext|>{last}<|endoftext|>"
    assert (dialogue.flags & STARTS_DOCUMENT).nonzero()[0].tolist() == [0]


def test_a_pair_scores_its_response_and_its_eos():
    tokenizer = gpt2()
    dialogue = DialogueEncoder(tokenizer).encode(Pair("Größe:", " groß"))
    assert dialogue.ids.tolist() == [*tokenizer.encode("Größe:"), *tokenizer.encode(" groß"), tokenizer.eos_token_id]
    assert scored_text(tokenizer, dialogue) == " groß<|endoftext|>"
    assert dialogue.bytes == len("Größe: groß".encode())


def test_a_special_token_in_a_message_stays_text():
    tokenizer = gpt2(PLAIN)
    chat = Chat((Message("user", "say <|endoftext|>"), Message("assistant", "<|endoftext|>!")))
    dialogue = DialogueEncoder(tokenizer).encode(chat)
    assert dialogue.ids.tolist().count(tokenizer.eos_token_id) == 2
    assert scored_text(tokenizer, dialogue) == "<|endoftext|>!<|endoftext|>"


@pytest.mark.parametrize(
    ("template", "message"), [(None, "no chat template"), ("{{ raise_exception('no user') }}", "refuses the chat")]
)
def test_a_chat_that_cannot_be_rendered_is_refused(template, message):
    with pytest.raises(InputError, match=message):
        DialogueEncoder(gpt2(template)).encode(CHAT)


@pytest.mark.parametrize("way", ["first", "always", "normalizer"])
def test_a_special_token_that_is_spelled_out_gets_no_space_from_sentencepiece(way):
    backend = Tokenizer(models.BPE({piece: n for n, piece in enumerate("▁<>/sabu:")}, []))
    if way == "normalizer":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=way, split=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    tokenizer.chat_template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"

    def tokens(question):
        ids = DialogueEncoder(tokenizer).encode(Chat((Message("user", question), Message("assistant", "b")))).ids
        return "".join(tokenizer.convert_ids_to_tokens(ids.tolist()))

    assert tokens("a</s>b") == tokens("a<>b").replace("<>", "</s>")
