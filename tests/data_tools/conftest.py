import logging

import pytest

from data_tools.inputs import parts
from data_tools.output import shards
from data_tools.tokenizing import batches
from tests.data_tools.converting import DOCUMENTS, write_jsonl


@pytest.fixture
def small_shards_and_batches(monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 4096)
    monkeypatch.setattr(batches, "PIECE_CHARACTERS", 500)
    monkeypatch.setattr(parts, "PART_BYTES", (1000, 1000))


@pytest.fixture
def notes(caplog, monkeypatch):
    logger = logging.getLogger("data_tools")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.INFO, "data_tools")
    return caplog


@pytest.fixture
def corpus(tmp_path):
    return write_jsonl(tmp_path / "corpus.jsonl", DOCUMENTS)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
