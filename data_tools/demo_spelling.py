"""Write the chat demo's questions, which ask to spell the words of the demo's corpus. No word is in two files."""

import hashlib
import json
import re
import sys
from typing import Any

from data_tools.common.storage import Store
from data_tools.demo_corpus import documents

_QUESTIONS = ("Spell {}.", "How do you spell {}?", "What are the letters of {}?")
_BENCHMARK, _VAL, _FINETUNE = 1000, 200, 2000  # words; GRPO gets all the others


def exchanges() -> list[tuple[str, str]]:
    words = {word for text in documents() for word in re.findall(r"\b[a-z]{3,10}\b", text)}
    shuffled = sorted(words, key=lambda word: hashlib.sha256(word.encode()).digest())
    return [(_QUESTIONS[n % len(_QUESTIONS)].format(word), " ".join(word)) for n, word in enumerate(shuffled)]


def files() -> dict[str, list[dict[str, Any]]]:
    held_out, others = (every := exchanges())[:_BENCHMARK], every[_BENCHMARK:]
    rows = [{"instruction": question, "output": answer} for question, answer in others]
    return {
        "spelling": [{"question": question, "answer": answer} for question, answer in held_out],
        "val": rows[:_VAL],
        "finetune": rows[_VAL : _VAL + _FINETUNE],
        "grpo": rows[_VAL + _FINETUNE :],
    }


if __name__ == "__main__":
    for name, rows in files().items():
        if not (out := Store(f"{sys.argv[1]}/{name}.jsonl")).version():
            out.write_if("".join(json.dumps(row) + "\n" for row in rows).encode(), None)
