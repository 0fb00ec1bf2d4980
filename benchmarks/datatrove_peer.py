"""datatrove's side of `curation_speed`. It runs in datatrove's own environment, in the benchmark's folder."""

import json
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from datatrove.data import Document
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline import dedup, filters
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter

FILTERS = {
    "repetition": filters.GopherRepetitionFilter(),
    "gopher": filters.GopherQualityFilter(),
    "c4": filters.C4QualityFilter(),
    "fineweb": filters.FineWebQualityFilter(),
}


def curate(cores: int, names: list[str]) -> None:
    """The filters, and then the four stages of MinHash."""
    files = len(list(Path("corpus").iterdir()))
    chosen = [FILTERS[name] for name in names]
    stages = [
        (
            [
                JsonlReader("corpus"),
                *chosen,
                JsonlWriter("filtered", compression=None),
                dedup.MinhashDedupSignature("signed"),
            ],
            files,
        ),
        ([dedup.MinhashDedupBuckets("signed", "buckets")], 14),
        ([dedup.MinhashDedupCluster("buckets", "remove")], 1),
        ([JsonlReader("filtered"), dedup.MinhashDedupFilter("remove"), JsonlWriter("kept", compression=None)], files),
    ]
    for number, (steps, tasks) in enumerate(stages):
        LocalPipelineExecutor(steps, tasks, min(cores, tasks), f"logs/{number}", start_method="fork").run()


def decisions(text: str) -> dict[str, bool]:
    return {name: each.filter(Document(text, "")) is True for name, each in FILTERS.items()}


if __name__ == "__main__":
    if sys.argv[1] == "decide":
        with ProcessPoolExecutor() as pool:
            found = list(pool.map(decisions, json.loads(Path("sample.json").read_text()), chunksize=8))
        Path("decisions.json").write_text(json.dumps(found))
    else:
        curate(int(sys.argv[1]), sys.argv[2:])
