"""Writes docs/architectures.md from the comparison of every architecture."""

import re
import tempfile
from pathlib import Path

import transformers

from tests.conformance.comparison import compare
from tests.conformance.tiny_models import ARCHITECTURES

PAGE = Path(__file__).parents[2] / "docs/architectures.md"
VERSION = f"transformers {transformers.__version__}"
_TEXT = """# Hugging Face architectures

<!-- Written by `python -m tests.conformance.table`. -->

`make conformance` builds each of the {count} causal architectures of {version} tiny, with
random weights, and holds `hf_causal_lm` against plain transformers with eager attention, in fp32 on a CPU:

- the loss, any balancing loss, and every gradient;
- the same for packed documents, against each document alone, with windows and chunks shorter than a document;
- twelve greedy tokens;
- the log-likelihoods of a benchmark, whose choices share their context where the architecture allows it;
- the logits of the export.

Each architecture agrees in all of these, or is refused with a reason. {trains} train, and {isolates} of those keep
packed documents apart. The rest of them need `model.isolate_documents: false`. An architecture that is not listed,
such as a later version's, has only [the probes](adapting.md#packed-documents) with which every run starts.

| `model_type` | Trains | Keeps documents apart | Note |
|---|---|---|---|
"""


def row(kind, verdict):
    if verdict.trains:
        cells = "yes", "yes" if verdict.isolates else "no", "has a balancing loss" * verdict.balances
    elif verdict.is_tested:
        cells = "refused", "", re.split(r"(?<=\w)\. ", verdict.reason)[0]
    else:
        cells = "not tested", "", f"plain transformers fails on the tiny model ({verdict.reason})"
    return f"| `{kind}` | {' | '.join(cells)} |"


def main():
    verdicts = {}
    for kind in ARCHITECTURES:
        with tempfile.TemporaryDirectory() as folder:
            verdicts[kind] = compare(kind, Path(folder))
    counts = {name: sum(getattr(verdict, name) for verdict in verdicts.values()) for name in ("trains", "isolates")}
    rows = "".join(f"{row(*item)}\n" for item in verdicts.items())
    PAGE.write_text(_TEXT.format(count=len(verdicts), version=VERSION, **counts) + rows)


if __name__ == "__main__":
    main()
