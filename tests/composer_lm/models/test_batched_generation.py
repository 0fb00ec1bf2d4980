import random
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from composer_lm.models.generation import batched, sample
from composer_lm.models.generation.batched import Generator, Request
from composer_lm.models.generation.sampling import Sampling
from composer_lm.models.generation.text import Decoder
from composer_lm.models.loading.trained import load_model
from composer_lm.models.mpt.config import MPTConfig
from data_tools.common.errors import InputError
from data_tools.tokenizing.vocabularies import byte_tokenizer
from tests.composer_lm.models import tiny

ENDINGS = {1, 2, 3}
BYTES = byte_tokenizer()


def requests(count=12, longest=20):
    chance = random.Random(0)
    prompts = [[chance.randrange(tiny.VOCAB) for _ in range(chance.randint(1, longest))] for _ in range(count)]
    return [Request(prompt, (row, copy)) for row, prompt in enumerate(prompts) for copy in range(2)]


def alibi():
    network = MPTConfig(
        vocab_size=tiny.VOCAB, max_seq_len=tiny.CONTEXT, d_model=24, n_heads=3, n_layers=2, positions="alibi"
    ).build()
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return network.eval()


@pytest.mark.parametrize("kind", [*tiny.MIXES, "alibi", "mistral", "gemma2"])
def test_a_batch_gives_the_greedy_text_of_each_prompt_alone_even_past_the_context(kind, base, caplog):
    if kind in tiny.MIXES:
        network = tiny.model(**tiny.MIXES[kind])
    else:
        network = alibi() if kind == "alibi" else load_model(base(kind)).network
    completions = Generator(network, ENDINGS).complete(requests(6), Sampling(20, temperature=0))
    for request, (tokens, is_ended) in zip(requests(6), completions, strict=True):
        alone = list(sample(network, request.prompt, max_new_tokens=20, temperature=0))
        end = next((n + 1 for n, token in enumerate(alone) if token in ENDINGS), None)
        assert (tokens, is_ended) == (alone[:end], end is not None)
    assert "one sequence at a time" not in caplog.text


def test_a_sample_depends_on_its_seed_and_key_alone(monkeypatch):
    network, sampling = tiny.model(), Sampling(12, seed=5)
    together = Generator(network, ENDINGS).complete(requests(), sampling)
    assert len({len(tokens) for tokens, _ in together}) > 3
    assert together[0] != together[1]
    assert Generator(network, ENDINGS).complete(requests(), Sampling(12, seed=6)) != together
    assert Generator(network, ENDINGS, batch_size=5).complete(requests()[::-1], sampling) == together[::-1]
    monkeypatch.setattr(batched, "_CPU", batched._Limits(sequences=9, cache_bytes=30_000, prompt_tokens=20))
    assert Generator(network, ENDINGS).complete(requests(), sampling) == together
    monkeypatch.setattr(batched, "_try_cache", lambda network: 0)
    assert Generator(network, ENDINGS).complete(requests(), sampling) == together


def test_a_shared_prompt_is_read_once_and_finished_rows_leave():
    network, shapes = tiny.model(), []
    generator = Generator(network)
    generator.complete([], Sampling(1))
    network.embedding.register_forward_hook(lambda module, given, _: shapes.append(tuple(given[0].shape)))
    generator.complete([Request([5, 6, 7, 8], (n,), max_new_tokens=n) for n in range(1, 5)], Sampling(9))
    assert shapes == [(1, 4), (3, 1), (2, 1), (1, 1)]


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [1, 4, 2, 3, 0]),
        ({"temperature": 0.5}, [1, 16, 4, 9, 0]),
        ({"temperature": 1e-320}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 4, 0, 3, 0]),
        ({"top_p": 0.75}, [0, 4, 2, 3, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3, 0]),
    ],
)
def test_tokens_are_drawn_in_the_right_proportions(options, weights):
    sampling = Sampling(1, seed=0, **options)
    logits = torch.tensor([1.0, 4, 2, 3, 0]).log().expand(4000, -1)
    counts = Counter(sampling.choose(logits, [sampling.generator((row,)) for row in range(4000)]))
    assert set(counts) == {token for token, weight in enumerate(weights) if weight}
    assert [counts[n] / 4000 for n in range(5)] == pytest.approx([w / sum(weights) for w in weights], abs=0.025)


def test_top_p_reaches_into_a_long_tail():
    sampling = Sampling(1, top_p=0.5, seed=0)
    drawn = sampling.choose(-1e-6 * torch.arange(2000).expand(300, -1), [sampling.generator((n,)) for n in range(300)])
    assert 950 < max(drawn) <= 1000


def test_logits_that_are_not_finite_are_refused():
    with pytest.raises(InputError, match="not finite"):
        Sampling(1, temperature=0).choose(torch.tensor([[0.0, torch.nan]]), [])


@given(st.text("abé語\n", max_size=20), st.lists(st.text("abé語\n", min_size=1, max_size=3), max_size=2))
def test_a_text_ends_before_its_first_stop_string(text, stops):
    decoder, tokens = Decoder(BYTES, [BYTES.eos_token_id], stops), BYTES.encode(text)
    end = next((n for n in range(len(text) + 1) if any(stop in text[:n] for stop in stops)), len(text))
    expected = text[: min((text[:end].index(stop) for stop in stops if stop in text[:end]), default=end)]
    count = next((n for n in range(len(tokens) + 1) if decoder.has_stop([7], tokens[:n])), len(tokens))
    assert decoder.text([7], tokens[:count]) == expected
    assert "".join(decoder.stream([7], [*tokens, BYTES.eos_token_id, 7])) == expected
