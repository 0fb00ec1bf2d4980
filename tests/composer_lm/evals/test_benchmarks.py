"""Benchmarks against plain transformers, one text at a time."""

import json
import math
import statistics
from pathlib import Path

import pytest
import torch
from scipy.stats import sem
from transformers import AutoModelForCausalLM, AutoTokenizer

from composer_lm.cli import main
from composer_lm.data.benchmarks.prompts import read_benchmarks
from composer_lm.data.benchmarks.requests import encode
from composer_lm.evals.benchmarks.answers import end_of, is_right
from composer_lm.models.gpt.network import GPT
from composer_lm.models.loading.trained import Trained
from composer_lm.models.mpt.config import MPTConfig
from composer_lm.models.probes import can_branch
from composer_lm.recipe.benchmarks import IclTask
from composer_lm.workflows.evaluate import score_benchmarks
from data_tools.common.errors import InputError
from data_tools.tokenizing.tokenizer import load_tokenizer
from data_tools.tokenizing.vocabularies import byte_tokenizer
from tests import benchmark_files
from tests.benchmark_files import log_likelihood, rows_of
from tests.chats import assistant, chat_tokenizer, user, write_rows
from tests.composer_lm.models import tiny


def benchmarks(rows, **settings):
    return read_benchmarks([IclTask(dataset_uri=write_rows(Path("t.jsonl"), rows), **settings)])


def test_eval_gives_every_score_as_its_definition_does(base, capsys):
    files = benchmark_files.write(Path(), "choice", "schema", "word", "pairs")
    assert main(["eval", base("llama"), "--tasks", *files, "--limit", "8", "--json", "--out", "each.jsonl"]) == 0
    scores, plain = json.loads(capsys.readouterr().out), AutoModelForCausalLM.from_pretrained(base("llama"))
    tokenizer, expected, centred = AutoTokenizer.from_pretrained(base("llama")), {}, []

    def score(context, ending):
        before = tokenizer.encode(context) or [tokenizer.eos_token_id]
        return log_likelihood(lambda ids: plain(ids).logits, before, tokenizer.encode(f" {ending}"), 64)

    options = {
        "choice": lambda row: [(row["query"], choice) for choice in row["choices"]],
        "schema": lambda row: [(context, row["continuation"]) for context in row["context_options"]],
        "word": lambda row: [(row["context"], row["continuation"])],
        "pairs": lambda row: [("", row["sentence_bad"]), ("", row["sentence_good"])],
    }
    results = list(map(json.loads, Path("each.jsonl").read_text().splitlines()))
    for kind, options_of in options.items():
        rights, normed, golds, sizes, chances = [], [], [], [], []
        for row, result in zip(rows_of(kind)[:8], (each for each in results if each["task"] == kind), strict=True):
            pairs, gold = options_of(row), row.get("gold", int(kind == "pairs"))
            values, are_greedy = zip(*(score(*pair) for pair in pairs), strict=True)
            assert result["log_likelihoods"] == pytest.approx(values, abs=1e-4)
            by_length = [value / len(ending) for value, (_, ending) in zip(values, pairs, strict=True)]
            rights.append(are_greedy[0] if kind == "word" else values.index(max(values)) == gold)
            normed.append(by_length.index(max(by_length)) == gold)
            golds.append(values[gold]), sizes.append(1 + len(pairs[gold][1]))
            chances.append(0 if kind == "word" else 1 / len(pairs))
        expected |= {f"{kind}/acc": statistics.fmean(rights), f"{kind}/acc_stderr": sem(rights)}
        expected[f"{kind}/bits_per_byte"] = -sum(golds) / sum(sizes) / math.log(2)
        expected |= {"choice/acc_norm": statistics.fmean(normed)} if kind == "choice" else {}
        expected |= {"word/perplexity": math.exp(-statistics.fmean(golds))} if kind == "word" else {}
        centred.append((statistics.fmean(rights) - statistics.fmean(chances)) / (1 - statistics.fmean(chances)))
    expected["benchmarks/centred_mean"] = statistics.fmean(centred)
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-4)


class Leaky(GPT):
    """A plug-in that takes no positions, and has logits of its own."""

    def logits(self, input_ids, cache=None):
        return super().logits(input_ids, cache).tanh()


NETWORKS = {
    "rotary": lambda: tiny.model(vocab_size=300, max_seq_len=24, n_kv_heads=2),
    "learned": lambda: tiny.model(vocab_size=300, max_seq_len=24, **tiny.GPT2),
    "alibi": lambda: MPTConfig(vocab_size=300, max_seq_len=24, d_model=48, n_heads=6, positions="alibi").build(),
    "plug-in": lambda: Leaky(tiny.config(vocab_size=300, max_seq_len=24, init_std=0.2)),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_long_examples_lose_their_beginning_and_are_counted(name, caplog):
    network, tokenizer = NETWORKS[name]().eval(), chat_tokenizer(None, adds_bos=True)
    assert can_branch(network, "cpu") == (name != "plug-in")
    (benchmark,) = benchmarks([*rows_of("choice"), *rows_of("choice", 3)], num_fewshot=1)
    scores, results = score_benchmarks(Trained(network, tokenizer), [benchmark])
    cut = 0
    for options, result in zip(benchmark.prompts(), results, strict=True):
        pairs = [(tokenizer.encode(one), tokenizer.encode(other, add_special_tokens=False)) for one, other in options]
        assert pairs[0][0][0] == tokenizer.bos_token_id
        expected = [log_likelihood(network.logits, *pair, 24)[0] for pair in pairs]
        assert result["log_likelihoods"] == pytest.approx(expected, abs=1e-4)
        cut += any(len(one + other) > 25 for one, other in pairs)
    assert 0 < scores["t/truncated"] == cut < len(results) and f"{cut} of 12 examples do not fit" in caplog.text


def test_every_token_of_a_continuation_that_is_longer_than_the_context_is_scored():
    network = tiny.model(vocab_size=257)
    torch.nn.init.zeros_(network.head.weight)
    (benchmark,) = benchmarks([{"context": "a", "continuation": "b" * 50}])
    scores, _ = score_benchmarks(Trained(network, byte_tokenizer()), [benchmark])
    assert (scores["t/bits_per_byte"], scores["t/acc"]) == (pytest.approx(math.log2(257)), 0)


def test_one_long_answer_does_not_cut_the_other_prompts():
    (benchmark,) = benchmarks([{"context": "two plus two is", "answer": answer} for answer in ("4", "x" * 20)])
    assert len(encode(benchmark, byte_tokenizer(), 32).prompts[0]) == len("two plus two is")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("val.jsonl", '{"context": "a", "continuation": "b"}', "both are named 'val'"),
        ("t.jsonl", '{"context": "a", "answer": "x\\n#### "}', "is empty"),
        ("t.yaml", "icl_tasks: 3", "lists no"),
    ],
)
def test_eval_refuses_a_task_before_it_loads_the_model(name, text, message, capsys):
    Path(name).write_text(text)
    assert main(["eval", "absent", "--data", "absent", "--tasks", name]) == 2 and message in capsys.readouterr().err


def test_chat_asks_in_the_template_with_solved_examples_as_earlier_exchanges():
    rows, tokenizer = [{"question": f"q{n}?", "answer": f"a{n}"} for n in range(2)], chat_tokenizer()
    encoded = encode(benchmarks(rows, chat=True, num_fewshot=1, prompt_string="Say: ")[0], tokenizer, 200)
    chat = [user("Say: q1?"), assistant("a1"), user("q0?")]
    assert encoded.prompts[0] == tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    assert encoded.option_bytes == [2, 2]
    with pytest.raises(InputError, match="no chat template"):
        encode(benchmarks(rows, chat=True)[0], byte_tokenizer(), 200)
    with pytest.raises(InputError, match="example_delimiter"):
        benchmarks(rows, chat=True, example_delimiter="--")
    with pytest.raises(InputError, match="asks no question"):
        benchmarks(rows_of("pairs"), chat=True)


def test_generated_answers_are_greedy_and_categories_have_their_own_scores():
    tokenizer, plain = (
        load_tokenizer("distilbert/distilgpt2"),
        AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"),
    )
    context = "1 2 3 4 5 6 7"
    ids = plain.generate(torch.tensor([tokenizer.encode(context)]), max_new_tokens=2, do_sample=False)
    answer = tokenizer.decode(ids[0, -2:])
    rows = [{"context": context, "answer": "x", "aliases": [answer], "category": "a b"}]
    rows += [{"context": context, "answer": answer.split()[0], "category": "c"}]
    write_rows(Path("t.jsonl"), rows)
    Path("tasks.yaml").write_text(
        "icl_tasks: [{dataset_uri: t.jsonl, has_categories: true, generation_kwargs: {max_new_tokens: 2}}]"
    )
    assert main(["eval", "distilbert/distilgpt2", "--tasks", "tasks.yaml", "--out", "each.jsonl"]) == 0
    results = list(map(json.loads, Path("each.jsonl").read_text().splitlines()))
    assert [(each["generated"], each["exact_match"]) for each in results] == [(answer, True), (answer, False)]


@pytest.mark.parametrize(
    ("answer", "generated", "is_match"),
    [
        ("The Beatles", " beatles.\nQuestion: who", True),
        ("Paris", " Paris, Texas", False),
        ("A", "", False),
        ("A", "\n a\n", True),
        ("3.5", " 35", False),
        ("3", " -3", False),
        ("So\n#### 1000", " One\nthousand\n#### 1,000\n#### 2", True),
        ("So\n#### 4", " 4 is wrong\n\n#### 4", False),
    ],
)
def test_an_answer_ends_at_its_line_and_must_match_whole(answer, generated, is_match):
    (benchmark,) = benchmarks([{"context": "x", "answer": answer}])
    assert is_right(generated[: end_of(generated, benchmark)], benchmark.examples[0], benchmark) == is_match
