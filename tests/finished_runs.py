"""Run folders that are written, and not trained."""

import json
from pathlib import Path

import yaml


def write_run(folder, metrics=(), tables=(), summary=None, **recipe):
    folder = Path(folder)
    folder.mkdir(parents=True)
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    (folder / "summary.json").write_text(json.dumps(summary or {"status": "failed", "best": None}))
    for name, rows in (("metrics", metrics), ("tables", tables)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def write_finished(folder, scores, facts=None, **recipe):
    summary = {"status": "finished", "step": 10, "tokens": 1000, "metrics": scores} | (facts or {})
    return write_run(folder, [{"step": 10, **scores}], summary=summary, run_name=Path(folder).name, **recipe)
