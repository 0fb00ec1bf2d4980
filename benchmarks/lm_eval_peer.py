"""lm-evaluation-harness on local files in LLM Foundry's formats, with its own prompts. It runs in its own environment.

python benchmarks/lm_eval_peer.py MODEL BATCH_SIZE LIMIT OUT FILE...
"""

import json
import sys
import time
from pathlib import Path

from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager


def task_of(file: Path) -> dict:
    with file.open() as lines:
        first = json.loads(next(lines))
    task = {"task": file.stem, "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(file)}}}
    task |= {"test_split": "test", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    if "choices" in first:
        ending = "Answer:" if first["query"].endswith("\n") else "\nAnswer:"
        prompts = {"doc_to_text": lambda row: row["query"] + ending, "doc_to_choice": lambda row: row["choices"]}
        return task | prompts | {"doc_to_target": "gold"}
    if "context_options" in first:
        prompts = {"doc_to_text": lambda row: row["gold"], "doc_to_choice": lambda row: row["context_options"]}
        return task | prompts | {"doc_to_target": lambda row: row["continuation"]}
    prompts = {"doc_to_text": lambda row: row["context"], "doc_to_target": lambda row: " " + row["continuation"]}
    return task | prompts | {"output_type": "loglikelihood"}


def main(model: str, batch_size: str, limit: str, out: str, *files: str) -> None:
    loaded = HFLM(model, batch_size=int(batch_size), device="cpu", dtype="float32")
    started, tasks = time.perf_counter(), [task_of(Path(file)) for file in files]
    options = {"limit": int(limit) or None, "bootstrap_iters": 0, "task_manager": TaskManager(include_defaults=False)}
    found = simple_evaluate(loaded, tasks=tasks, **options)
    scores = {
        name: [[float(answer[0]) for answer in sample["filtered_resps"]] for sample in samples]
        for name, samples in found["samples"].items()
    }
    Path(out).write_text(json.dumps({"seconds": time.perf_counter() - started, "log_likelihoods": scores}))


if __name__ == "__main__":
    main(*sys.argv[1:])
