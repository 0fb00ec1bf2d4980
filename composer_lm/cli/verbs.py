"""What each verb does with its arguments: call one workflow, and print its result. Each imports only what it needs.

Flags that the first release lacked are read with `getattr`, since a caller's own `Namespace` may not have them.
"""

import json
import os
import signal
import sys
import time
from argparse import Namespace as Arguments
from typing import Any

from composer_lm.checkpoints.run_folder import strict
from composer_lm.distributed.launcher import launch, report_file
from composer_lm.distributed.signals import Preempted
from composer_lm.distributed.world import World, train_command
from data_tools.common.errors import Failure, InputError


def run_inspect(args: Arguments) -> None:
    from data_tools.output.inspection import inspect_shards

    inspect_shards(args.shards, args.verify)


def run_cat(args: Arguments) -> None:
    from data_tools.output.inspection import cat

    cat(args.shards, args.split, getattr(args, "mask", False))


def run_plan(args: Arguments) -> None:
    from composer_lm.cli.plan_text import describe
    from composer_lm.workflows.plan import plan

    sizes = {name: getattr(args, name) for name in ("world_size", "gpu_memory", "seq_len", "vocab_size", "data_tokens")}
    planned = plan(args.recipe, args.overrides, **sizes)
    print(json.dumps(planned) if args.json else "\n".join(describe(planned)))


def run_train(args: Arguments) -> int:
    if ranks := getattr(args, "ranks", None):
        return launch(ranks, [*train_command(1), args.recipe, *args.overrides])

    from composer_lm.workflows.fit import fit

    try:
        fit(args.recipe, args.overrides)
    except Failure as failure:
        if World.detect().local_rank and not report_file():  # under another launcher than ours
            # Give the first rank time to report the same failure. The launcher then ends this one silently.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            if isinstance(failure, Preempted):  # a launcher that was signalled will not signal again
                time.sleep(1)
                os._exit(failure.exit_status)
            time.sleep(10)
        raise
    return 0


def run_batch(args: Arguments) -> None:
    from composer_lm.workflows.batch import batch_rows
    from data_tools.output.inspection import json_line

    for row in batch_rows(args.recipe, args.overrides, step=args.step, count=args.count, rewinds=args.rewinds):
        texts = {key: json_line(row[key]) for key in ("text", "rejected") if key in row}
        source = [f"{key} {value}" for key, value in row.items() if key not in texts and value is not None]
        print(json_line(row) if args.json else "  ".join([*source, *texts.values()]))


def run_sweep(args: Arguments) -> None:
    from composer_lm.workflows.sweep import sweep

    sweep(args.sweep, args.overrides, ranks=args.ranks, out=args.out)


def run_ladder(args: Arguments) -> None:
    from composer_lm.workflows.ladder import ladder

    ladder(args.ladder, args.overrides, ranks=args.ranks, out=args.out)


def run_scaling(args: Arguments) -> None:
    from composer_lm.studies.scaling.plots import lines_of
    from composer_lm.workflows.scaling import scaling

    names = ("predict", "budget", "metric", "non_embedding", "max_parameters", "out")
    result = scaling(args.sources, where=dict(args.where), **{name: getattr(args, name) for name in names})
    print(json.dumps(result) if args.json else "\n".join(lines_of(result)))


def run_runs(args: Arguments) -> None:
    from composer_lm.report.text import write_csv
    from composer_lm.workflows.runs import compare

    comparison = compare(args.folders, args.metric, args.mode)
    if args.csv:
        rows = comparison.flat_rows()
        write_csv(sys.stdout, rows, list(dict.fromkeys(name for row in rows for name in row)))
    else:
        print("\n".join(json.dumps(row, default=str) for row in comparison.rows()) if args.json else comparison.text())


def run_merge(args: Arguments) -> None:
    from composer_lm.workflows.merge import merge

    count = merge(args.models, args.out, which=args.which, weights=args.weights, overwrite=args.overwrite)
    print(f"Merged {count} checkpoints into {args.out}")


def run_report(args: Arguments) -> None:
    from composer_lm.workflows.report import report

    print(report(args.runs, args.out))


def run_bench(args: Arguments) -> None:
    from composer_lm.workflows.bench import Grid, bench

    switches = ([value == "on" for value in axis] for axis in (args.checkpointing, args.compile))
    grid = Grid(args.microbatch, args.precision, args.sharding, *switches)
    sizes = {name: getattr(args, name) for name in ("steps", "ranks", "seq_len", "vocab_size")}
    for line in bench(args.recipe, args.overrides, grid, **sizes):
        print(line, flush=True)


def run_eval(args: Arguments) -> None:
    from composer_lm.report.text import score_lines
    from composer_lm.workflows.evaluate import evaluate

    names = ("data", "split", "documents", "tasks", "limit", "num_fewshot", "chat", "out")
    for scores in evaluate(args.model, **{name: getattr(args, name, None) for name in names}, **_loading(args)):
        if args.json:
            print(json.dumps(strict(scores)), flush=True)
        elif "step" in scores or getattr(args, "tasks", None):
            step = f"step {scores.pop('step')}  " if "step" in scores else ""
            print("\n".join(step + line for line in score_lines(scores)), flush=True)
        else:
            print("\n".join(f"{name:<24}{value:.4f}" for name, value in scores.items()))


def run_generate(args: Arguments) -> None:
    inputs, batch_size = (getattr(args, name, None) for name in ("input", "batch_size"))
    if inputs:
        if not args.out or args.prompt or args.prompts:
            raise InputError("To answer the rows of --input, give --out, and neither --prompt nor --prompts.")
        from composer_lm.workflows.answer import answer

        options = {"chat": args.chat, "count": args.count or 1, "batch_size": batch_size, **_sampling(args)}
        print(f"Wrote {answer(args.model, inputs, args.out, _loading(args), **options):,} rows to {args.out}")
    elif args.prompts or args.count or args.out or batch_size:
        if not (args.prompts and args.out) or args.prompt or args.chat:
            raise InputError(
                "To write labelled rows, give --prompts and --out, and neither --prompt nor --chat. "
                "To answer a file of prompts or chats, give --input and --out."
            )
        from composer_lm.workflows.augment import augment

        options = {"batch_size": batch_size, **_sampling(args)}
        rows = augment(args.model, args.prompts, args.count or 1, args.out, _loading(args), **options)
        print(f"Wrote {rows:,} rows to {args.out}")
    else:
        from composer_lm.workflows.generate import generate

        for text in generate(args.model, args.prompt, chat=args.chat, **_loading(args), **_sampling(args)):
            print(text, end="", flush=True)
        print()


def run_chat(args: Arguments) -> None:
    from composer_lm.cli.conversation import converse
    from composer_lm.workflows.chat import ChatSession

    converse(ChatSession(args.model, args.system, _loading(args), **_sampling(args)))


def run_predict(args: Arguments) -> None:
    from composer_lm.workflows.predict import predict

    options = {"text_field": args.text_field, "batch_size": args.batch_size, **_loading(args)}
    options["text_pair_field"] = getattr(args, "text_pair_field", None)
    rows = predict(args.model, args.input, args.out, **options)
    print(f"Wrote {rows:,} rows to {args.out}")


def run_export(args: Arguments) -> None:
    from composer_lm.workflows.export import export

    options = {"overwrite": args.overwrite, "adapter": args.adapter, "dtype": getattr(args, "dtype", None) or "fp32"}
    kind = export(args.model, args.out, **options, **_loading(args))
    print(f"Exported a {kind} to {args.out}")


def run_init(args: Arguments) -> None:
    from composer_lm.workflows.init import init

    print(f"Wrote {len(init(args.folder))} recipes to {args.folder}")


def _loading(args: Arguments) -> dict[str, Any]:
    return {name: getattr(args, name) for name in ("which", "base", "trust_remote_code")}


def _sampling(args: Arguments) -> dict[str, Any]:
    names = ("max_new_tokens", "temperature", "top_k", "top_p", "seed")
    return {name: getattr(args, name) for name in names} | {"stop": getattr(args, "stop", None) or ()}
