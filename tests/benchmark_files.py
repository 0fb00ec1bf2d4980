"""Small benchmarks of each kind, and their log-likelihoods computed one text at a time."""

import random

import torch

from tests.chats import write_rows

_WORDS = ["a", "an", "the", "for", "form", "name", "is", "in", "int", "it"]


def rows_of(kind, count=9, seed=0):
    """Few words, so that many texts begin alike."""
    chance = random.Random(seed)

    def text(most):
        return " ".join(chance.choices(_WORDS, k=chance.randint(1, most)))

    def row():
        return {
            "choice": {"query": text(4), "choices": [text(2) for _ in range(chance.randint(2, 4))], "gold": 1},
            "schema": {"context_options": [text(3), text(3)], "continuation": text(2), "gold": chance.randint(0, 1)},
            "word": {"context": text(4), "continuation": text(1)},
            "pairs": {"sentence_good": text(4), "sentence_bad": text(4)},
            "answer": {"context": text(2), "answer": text(1), "aliases": []},
        }[kind]

    return [row() for _ in range(count)]


def write(folder, *kinds, count=9):
    return [write_rows(folder / f"{kind}.jsonl", rows_of(kind, count)) for kind in kinds]


@torch.no_grad()
def log_likelihood(logits_of, context, continuation, longest):
    """Of ids. `logits_of` takes a batch of one text. Also whether each token was the likeliest."""
    ids, wanted = torch.tensor([*context, *continuation][-longest - 1 : -1]), torch.tensor(continuation)
    log_probs = logits_of(ids[None])[0, -len(wanted) :].double().log_softmax(1)
    return log_probs.gather(1, wanted[:, None]).sum().item(), bool((log_probs.argmax(1) == wanted).all())
