"""Chat templates of each kind that makers publish, and tokenizers that have them.

In a template here, « and » enclose what the assistant writes. That is the truth for a test; a tokenizer gets the
template without them.
"""

import json
import re
from pathlib import Path

from tokenizers import AddedToken, processors

from data_tools.tokenizing.tokenizer import load_tokenizer
from data_tools.tokenizing.vocabularies import byte_tokenizer

_CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}"
_TOOLS = "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
_PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\nOPENING{% endif %}"


def _chatml(answer, opening=""):
    turn = "{% if m.role == 'assistant' %}ANSWER<|im_end|>»{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}"
    loop = "{% for m in messages %}<|im_start|>{{ m.role }}{{ '\\n' }}" + turn + "{% endfor %}"
    return (_TOOLS + loop + _PROMPT).replace("ANSWER", answer + _CALLS).replace("OPENING", opening)


TEMPLATES = {
    "chatml": _chatml(
        "«{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    ),
    "drops earlier reasoning": _chatml("«{{ m.content if loop.last else m.content.split('</think>')[-1] }}"),
    "opens the reasoning": _chatml(
        "{% if loop.last %}<think>«{{ m.reasoning_content }}</think>{% else %}«{% endif %}"
        "{{ m.content.split('</think>')[-1] | trim }}",
        "<think>",
    ),
    "moves the system text": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}« {{ m.content | trim }}CALLS"
        "<|endoftext|>»{% elif m.role != 'system' %}[INST]{% if loop.last and messages[0].role == 'system' %}"
        "{{ messages[0].content }} | {% endif %}{{ m.content | tojson if m.role == 'tool' else m.content }}[/INST]"
        "{% endif %}{% endfor %}"
    ).replace("CALLS", _CALLS),
    "ends the last turn and a call otherwise": (
        "{% for m in messages %}<|im_start|>{{ m.role }}{% if m.role == 'assistant' %}«:{{ m.content }}CALLS"
        "{{ '<|call|>' if m.tool_calls else '<|im_end|>' if add_generation_prompt or not loop.last else eos_token }}»"
        "{% else %}:{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
        "{{ '<|im_start|>assistant' if add_generation_prompt }}"
    ).replace("CALLS", _CALLS),
    "plain words, and an EOS for each answer": (
        "{% for m in messages %}{{ m.role | upper }}:{% if m.role == 'assistant' %}« {{ m.content }}CALLS"
        "<|endoftext|>»{% else %} {{ m.content }} {% endif %}{% endfor %}{{ 'ASSISTANT:' if add_generation_prompt }}"
    ).replace("CALLS", _CALLS),
    "appends an EOS to the chat": _chatml("«{{ m.content }}") + "{{ '' if add_generation_prompt else eos_token }}",
}
SPECIAL = ["<|im_start|>", "<|im_end|>", "<|call|>", "[INST]", "[/INST]"]
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "The height of the sea."}}]
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Oban"}}}


def unmarked(template):
    return re.sub("[«»]", "", template)


def chat_tokenizer(template="chatml", adds_bos=False):
    """A tokenizer of bytes. `template` is one of the above by its name, or else Jinja, or None."""
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([AddedToken(token, special=True) for token in [*SPECIAL, "<s>"]], special_tokens=True)
    tokenizer.bos_token = "<s>"
    tokenizer.chat_template = template and unmarked(TEMPLATES.get(template, template))
    if adds_bos:
        first = [("<s>", tokenizer.bos_token_id)]
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s> $B", first)
    return tokenizer


def save_tokenizer(folder, *arguments, **options):
    chat_tokenizer(*arguments, **options).save_pretrained(folder)
    return str(folder)


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def as_format_1(out):
    """Turn shards that were made with --bos never into what the first release made of their tokenizer."""
    manifest = json.loads(Path(out, "manifest.json").read_text())
    for key in ("bos", "keep_special_tokens", "pair_format", "too_long", "special_tokens"):
        del manifest["settings"][key]
    del manifest["tokenizer"]["bos_id"], manifest["tokenizer"]["full_fingerprint"]
    Path(out, "manifest.json").write_text(json.dumps(manifest | {"format_version": 1}))
    load_tokenizer(manifest["settings"]["tokenizer"]).save_pretrained(Path(out, "tokenizer"))
