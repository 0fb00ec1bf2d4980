"""Write the demo's corpus as JSONL: real text that every Python has, its library's documentation and source."""

import json
import sys
import sysconfig
import tokenize
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

from data_tools.common.storage import Store


def documents() -> Iterator[str]:
    yield from topics.values()
    for module in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        with tokenize.open(module) as source:
            yield source.read()


if __name__ == "__main__":
    out = Store(sys.argv[1])
    if not out.version():
        out.write_if("".join(json.dumps({"text": text}) + "\n" for text in documents()).encode(), None)
