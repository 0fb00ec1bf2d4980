"""The verbs of the `composer-lm` command, and their arguments."""

import argparse
import re
from collections.abc import Callable, Iterator
from functools import partial

from composer_lm.cli import verbs
from data_tools import convert
from data_tools.common.console import Parser
from data_tools.common.options import TOKENIZER_FLAGS
from data_tools.inputs.options import unescape

Arguments = argparse.Namespace


def parse(argv: list[str]) -> Arguments:
    parser, by_name = _parser()
    verb = by_name.get(argv[0]) if argv else None
    if verb is None or verb.get_default("overrides") is None:
        return parser.parse_args(argv)
    options = ["--help", *re.findall(r"--[\w-]+", verb.format_usage())]
    return verb.parse_intermixed_args(list(_undashed(argv[1:], options)))


def _undashed(words: list[str], options: list[str]) -> Iterator[str]:
    """`--key=value`, `--key value` and a bare `--key`, which is true, become `key=value`, except for these options."""
    while words:
        word, *words = words
        name, has_value, _ = word.partition("=")
        if not name.startswith("--") or any(option.startswith(name) for option in options):
            yield word
        elif has_value:
            yield word[2:]
        else:
            yield f"{word[2:]}={words.pop(0) if words and not words[0].startswith('--') else 'true'}"


def _parser() -> tuple[Parser, dict[str, Parser]]:
    """The command's parser, and each verb's parser by its name."""
    parser = Parser(prog="composer-lm", description="Train and use language models with Composer.")
    subparsers = parser.add_subparsers(required=True, metavar="VERB")

    def verb(name: str, command: Callable[[Arguments], int | None], summary: str) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(command=command)
        return subparser

    convert.add_arguments(verb("convert", convert.run, "turn a corpus into shards"))
    trainer = verb("tokenizer", convert.run_tokenizer, "train a tokenizer on several sources, without making shards")
    convert.add_arguments(trainer, TOKENIZER_FLAGS)

    add = verb("inspect", verbs.run_inspect, "describe a folder of shards").add_argument
    add("shards", metavar="SHARDS")
    add("--verify", action="store_true", help="check every shard against its hash")

    add = verb("cat", verbs.run_cat, "print the documents in a folder of shards, as JSONL").add_argument
    add("shards", metavar="SHARDS")
    add("--split", default="train", metavar="S", help="default: train")
    add("--mask", action="store_true", help="for dialogues: every token, and the stretches that are scored")

    add = verb("init", verbs.run_init, "copy the shipped recipes into a folder, to edit").add_argument
    add("folder", nargs="?", default="recipes", metavar="DIR", help="default: recipes")

    add = verb("plan", verbs.run_plan, "show what a recipe would do, without allocating its model").add_argument
    add("recipe", metavar="RECIPE")
    add("overrides", nargs="*", default=[], metavar="key=value")
    add("--world-size", type=_count, default=1, metavar="N", help="the ranks over all nodes; default: 1")
    add("--gpu-memory", type=_count, metavar="GIB", help="plan for GPUs of this size; default: this machine's device")
    add("--seq-len", type=_count, metavar="N", help="if there are no shards yet; default: the recipe's, or up to 2048")
    add("--vocab-size", type=_count, metavar="N", help="likewise; default: the recipe's, or else 50257")
    add("--data-tokens", type=_count, metavar="N", help="likewise, the training split's; default: enough for one pass")
    add("--json", action="store_true", help="print one JSON object")

    add = verb("train", verbs.run_train, "train from a recipe, or resume its run").add_argument
    add("recipe", metavar="RECIPE", help="a YAML file, or a shipped recipe's name, such as gpt")
    add("overrides", nargs="*", default=[], metavar="key=value", help="as in max_duration=100ba or model.n_layers=2")
    add("--ranks", type=_count, metavar="N", help="start that many on this machine, in place of another launcher")

    add = verb("batch", verbs.run_batch, "print the text that a step trains on, with each row's source").add_argument
    add("recipe", metavar="RECIPE")
    add("overrides", nargs="*", default=[], metavar="key=value")
    add("--step", type=_count, required=True, metavar="N", help="counted from 1, as in metrics.jsonl")
    add("--count", type=_count, default=1, metavar="K", help="the number of steps; default: 1")
    add("--rewinds", type=_whole, metavar="N", help="as it was after N of the run's rewinds; default: after all")
    add("--json", action="store_true", help="print one JSON object for each row")

    add = verb("sweep", verbs.run_sweep, "search for a recipe's best settings, or resume that search").add_argument
    add("sweep", metavar="SWEEP_YAML", help="such as recipes/sweeps/shakespeare-char.yaml")
    add("overrides", nargs="*", default=[], metavar="key=value", help="of the recipe, in every trial")
    add("--ranks", type=_count, metavar="N", help="for each trial; default: the file's `ranks`, or else 1")
    add("--out", metavar="DIR", help="default: the file's `sweep_dir`, or else sweeps/NAME")

    add = verb("ladder", verbs.run_ladder, "train several sizes at several budgets, or resume that").add_argument
    add("ladder", metavar="LADDER_YAML", help="such as recipes/ladders/gpt.yaml")
    add("overrides", nargs="*", default=[], metavar="key=value", help="of the recipe, in every rung")
    add("--ranks", type=_count, metavar="N", help="for each rung; default: the file's `ranks`, or else 1")
    add("--out", metavar="DIR", help="default: the file's `ladder_dir`, or else ladders/NAME")

    add = verb("scaling", verbs.run_scaling, "fit a scaling law, and predict a larger run's loss").add_argument
    add(
        "sources", nargs="+", metavar="RUN|CSV", help="runs, folders of runs, or a table of parameters, tokens and loss"
    )
    add("--predict", nargs=2, type=_amount, metavar=("PARAMETERS", "TOKENS"), help="as in 1.4B 28B")
    add("--budget", type=_amount, metavar="FLOPS", help="to find the best size for; default: that of --predict")
    add("--metric", metavar="NAME", help="the loss; default: val/loss, or a table's column with 'loss' in its name")
    add("--non-embedding", action="store_true", help="count the parameters without embeddings and head")
    add("--where", type=_pair, action="append", default=[], metavar="COLUMN=VALUE", help="take only these rows")
    add("--max-parameters", type=_amount, metavar="N", help="leave larger runs out")
    add("--out", metavar="FILE", help="for the plots; default: scaling.html, in a single folder of runs or in this one")
    add("--json", action="store_true", help="print one JSON object")

    parser_of_runs = verb("runs", verbs.run_runs, "compare runs in a table, with means over their seeds")
    add, add_format = parser_of_runs.add_argument, parser_of_runs.add_mutually_exclusive_group().add_argument
    add("folders", nargs="*", default=["runs"], metavar="FOLDER", help="a run, or a folder above runs; default: runs")
    add("--metric", action="append", default=[], metavar="NAME", help="to show; the first ranks. Default: the losses")
    add("--mode", choices=["min", "max"], help="the way in which the first is better; default: by its name")
    add_format("--csv", action="store_true", help="print CSV, with every score")
    add_format("--json", action="store_true", help="print one JSON object for each row")

    add = verb("merge", verbs.run_merge, "average the weights of checkpoints or runs").add_argument
    add("models", nargs="+", metavar="MODEL", help="a run folder or a checkpoint")
    add("--out", required=True, metavar="DIR|URL")
    add("--which", metavar="best|last|N|all", help="of each run's checkpoints; default: the best, else the last")
    add("--weights", type=float, nargs="+", default=[], metavar="W", help="one for each checkpoint; default: equal")
    add("--overwrite", action="store_true", help="replace an earlier merge")

    add = verb("report", verbs.run_report, "plot one run, or several over each other, in an HTML file").add_argument
    add("runs", nargs="+", metavar="RUN", help="a run folder")
    add("--out", metavar="FILE", help="default: report.html, in the folder of a single run or else in this one")

    add = verb("bench", verbs.run_bench, "find a recipe's fastest settings here, with random tokens").add_argument
    add("recipe", metavar="RECIPE")
    add("overrides", nargs="*", default=[], metavar="key=value")
    add("--ranks", type=_count, metavar="N", help="default: one for each GPU, or else 1")
    add("--seq-len", type=_count, metavar="N", help="default: the recipe's or its data's, or else 2048")
    add("--vocab-size", type=_count, metavar="N", help="default: the recipe's or its data's, or else 50257")
    add("--steps", type=_count, default=5, metavar="N", help="timed in each trial, after a warm-up; default: 5")
    axis = partial(add, nargs="+", default=[])
    axis("--microbatch", type=_count, metavar="N", help="default: the two largest that fit, up to 65,536 tokens")
    axis("--precision", metavar="P", help="default: amp_bf16 and bf16, or amp_fp16 on an older GPU, or fp32 on a CPU")
    axis("--sharding", choices=["NO_SHARD", "SHARD_GRAD_OP", "FULL_SHARD"], help="default: all, on several ranks")
    axis("--checkpointing", choices=["off", "on"], help="of activations; default: both")
    axis("--compile", choices=["off", "on"], help="default: both, if there is a C++ compiler")

    add = _with_model(verb("eval", verbs.run_eval, "score a model on a split, or on benchmarks"), "|all").add_argument
    add("--data", metavar="SHARDS")
    add("--split", metavar="S", help="default: val")
    add("--documents", action="store_true", help="score each document's whole text, to compare across tokenizers")
    add("--tasks", nargs="+", default=[], metavar="FILE", help="benchmarks in JSONL, or a YAML file with `icl_tasks`")
    add("--limit", type=_count, metavar="N", help="score only the first N examples of each benchmark")
    add("--num-fewshot", type=_whole, nargs="+", metavar="N", help="solved examples before each one; default: 0")
    add("--chat", action="store_true", help="ask each example as a user's turn, in the model's chat template")
    add("--out", metavar="FILE", help="write each example's result to this JSONL file")
    add("--json", action="store_true", help="print one JSON object, or with --which all one for each checkpoint")

    writer = _with_model(verb("generate", verbs.run_generate, "continue a prompt, or answer a file of them"))
    add = _with_sampling(writer, max_new_tokens=200).add_argument
    add("--prompt", default="", metavar="TEXT", help="default: begin a new document")
    add("--chat", action="store_true", help="give the prompt as a user's turn, and print the answer alone")
    add("--input", metavar="FILE", help="instead, JSONL with `prompt` or `messages`: give each row a `completion`")
    add("--prompts", metavar="FILE", help="instead, labels, one a line: write texts for each. For prompts, use --input")
    add("--count", type=_count, metavar="N", help="with a file: the texts for each row or label; default: 1")
    add("--out", metavar="FILE", help="with a file: the JSONL file to write")
    add("--batch-size", type=_count, metavar="N", help="with a file: the texts written at once; default: by the model")

    talker = _with_model(verb("chat", verbs.run_chat, "hold a conversation with a chat model"))
    _with_sampling(talker, max_new_tokens=1024).add_argument("--system", metavar="TEXT", help="the system prompt")

    add = _with_model(verb("predict", verbs.run_predict, "classify each row of a file")).add_argument
    add("input", metavar="INPUT", help="CSV, JSONL, Parquet, or plain text with one text a line")
    add("--out", required=True, metavar="FILE", help="ending in .jsonl or .csv")
    add("--text-field", metavar="K", help="the column that holds the text; default: found by its name")
    add("--text-pair-field", metavar="K", help="for a model of pairs, the column that holds the second text")
    add("--batch-size", type=_count, default=32, metavar="N", help="default: 32")

    add = _with_model(verb("export", verbs.run_export, "save a model as a Hugging Face class")).add_argument
    add("--out", required=True, metavar="DIR|URL")
    add("--adapter", action="store_true", help="save the LoRA adapter alone; by default it is merged")
    add("--dtype", choices=["bf16", "fp16", "fp32"], help="of the weights; default: fp32")
    add("--overwrite", action="store_true", help="replace an earlier export")
    return parser, subparsers.choices


def _with_model(parser: argparse.ArgumentParser, more: str = "") -> argparse.ArgumentParser:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a run folder, a checkpoint, an export, or a Hugging Face name or folder")
    add(
        "--which",
        metavar=f"best|last|N{more}",
        help="a run's checkpoint; default: the best if it was kept, else the last",
    )
    add("--base", metavar="NAME", help="if MODEL is a saved adapter: another base of the same shape")
    add("--trust-remote-code", action="store_true", help="run the code that comes with a Hugging Face model")
    add("--code-path", action="append", default=[], metavar="FILE", help="a Python file that registers the model")
    return parser


def _with_sampling(parser: argparse.ArgumentParser, max_new_tokens: int) -> argparse.ArgumentParser:
    add = parser.add_argument
    add("--max-new-tokens", type=int, default=max_new_tokens, metavar="N", help=f"default: {max_new_tokens}")
    add("--temperature", type=float, default=0.8, metavar="T", help="0 always takes the likeliest token; default: 0.8")
    add("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="draw from the likeliest tokens that hold this much probability")
    add("--seed", type=int, metavar="N", help="gives the same text each time")
    add("--stop", type=unescape, action="append", metavar="TEXT", help="end before this text; may be repeated")
    return parser


def _amount(text: str) -> float:
    from composer_lm.studies.scaling.points import amount

    try:
        return amount(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"'{text}' is not a number above zero, as in 1.4B or 2e9") from None


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"'{text}' is not COLUMN=VALUE")
    return name.strip(), value.strip()


def _whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number")
    return int(text)


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above zero")
    return int(text)
