"""`eval`: one model or each checkpoint of a run, on a split of shards, on benchmarks, or on both."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from composer_lm.checkpoints.locating import locate_all
from composer_lm.checkpoints.run_folder import strict
from composer_lm.data.benchmarks.prompts import Benchmark, read_benchmarks
from composer_lm.distributed.world import World, keep_freed_memory
from composer_lm.models.loading.hf_format import is_hf_format
from composer_lm.models.loading.trained import Trained, load_model
from composer_lm.recipe.benchmarks import MEAN_LABEL, IclTask, listed_tasks
from composer_lm.recipe.loading import resolved_section
from composer_lm.recipe.places import Place
from composer_lm.tasks.choice import require_task
from composer_lm.workflows.outputs import check_writable, refuse_as_output
from composer_lm.workflows.score import score_shards
from data_tools.common.errors import InputError
from data_tools.common.storage import Store


def evaluate(
    model: str,
    *,
    data: str | None = None,
    split: str | None = None,
    documents: bool | None = False,
    tasks: Sequence[str] | None = None,
    limit: int | None = None,
    num_fewshot: Sequence[int] | None = None,
    chat: bool | None = False,
    out: str | None = None,
    which: str | None = None,
    **loading: Any,
) -> Iterator[dict[str, float]]:
    """The scores by name. With `which="all"` there are those of each checkpoint, with its `step`."""
    if not (data or tasks):
        raise InputError("There is nothing to score. Give --data SHARDS, or --tasks FILE.")
    if not data and (split or documents):
        raise InputError("--split and --documents are for shards. Give --data, or leave them out.")
    if not tasks and (limit or num_fewshot or chat or out):
        raise InputError("--limit, --num-fewshot, --chat and --out are for benchmarks. Give --tasks, or omit them.")
    given = {name: value for name, value in (("limit", limit), ("num_fewshot", num_fewshot), ("chat", chat)) if value}
    with Place("--tasks").blamed_for(ValueError):
        benchmarks = read_benchmarks([task.model_copy(update=given) for file in tasks or () for task in _tasks(file)])
    if data and (label := split or "val") in (benchmark.label for benchmark in benchmarks):
        raise InputError(
            f"A benchmark's scores would replace the split's, as both are named '{label}'. Rename its file."
        )
    if out:
        refuse_as_output(out, model, [*(tasks or ()), *(benchmark.task.dataset_uri for benchmark in benchmarks)])
        check_writable(out)
    scores_all = which == "all" and not is_hf_format(model)
    with tempfile.TemporaryDirectory() as scratch:
        examples = Path(scratch, "examples.jsonl")
        for location in locate_all(model) if scores_all else [model]:
            load = cache(partial(load_model, location, None if scores_all else which, **loading))
            scores = score_shards(load, model, data, split or "val", bool(documents)) if data else {}
            step = {"step": record.step} if scores_all and (record := load().record) else {}
            if benchmarks:
                found, results = score_benchmarks(load(), benchmarks)
                scores |= found
                with examples.open("a") as file:
                    file.writelines(json.dumps(strict(step | result)) + "\n" for result in results)
            if out:
                Store(out).upload(examples)
            yield step | scores


def _tasks(file: str) -> list[IclTask]:
    if not file.lower().endswith((".yaml", ".yml")):
        if Path(file).is_dir():
            raise InputError(f"{file} is a folder. Name the files in it, as in --tasks {Path(file, '*.jsonl')}")
        return [IclTask.model_validate(file)]
    listed, place = resolved_section(file, "icl_tasks")
    if not (listed and isinstance(listed, str | list | dict)):
        raise InputError(f"{file} lists no `icl_tasks`. Name a file that does, or a benchmark in JSONL.")
    tasks = []
    for number, task in enumerate(listed_tasks(listed)):
        with (place / number).blamed_for(ValueError):
            tasks.append(IclTask.model_validate(task))
    return tasks


def score_benchmarks(
    trained: Trained, benchmarks: Sequence[Benchmark]
) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """The scores by name, and each example's result."""
    from composer_lm.distributed.collectives import Ranks
    from composer_lm.distributed.devices import fastest_device
    from composer_lm.evals.benchmarks.scores import mean_scores
    from composer_lm.evals.benchmarks.scoring import Scoring

    require_task(trained.network, "causal_lm", "A classifier predicts no tokens, so it takes no --tasks. Give --data.")
    keep_freed_memory()
    device, alone = fastest_device(), Ranks(World(), timeout=0)
    network = trained.network.to(device)
    scorings = [Scoring(benchmark, network, trained.tokenizer, alone, device, None) for benchmark in benchmarks]
    scores, outcomes = dict[str, float](), []
    for scoring in scorings:
        for part in tqdm(range(scoring.parts), scoring.benchmark.label, unit="batch", leave=False, disable=None):
            scoring.score_part(part)
        outcomes.append(outcome := scoring.outcome())
        scores |= {f"{scoring.benchmark.label}/{name}": value for name, value in outcome.scores.items()}
    scores |= {f"{MEAN_LABEL}/{name}": value for name, value in mean_scores(outcomes).items()}
    return scores, [result for outcome in outcomes for result in outcome.examples]
