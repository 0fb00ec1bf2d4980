import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest
from streaming import MDSWriter

from composer_lm.data.collation import Sequences
from composer_lm.data.shards import Shards
from composer_lm.distributed.world import World
from composer_lm.models.loading.trained import load_model
from composer_lm.recipe.loading import load_recipe
from composer_lm.training.job import Job
from composer_lm.workflows.fit import fit
from composer_lm.workflows.plan import plan
from data_tools.common.errors import InputError
from data_tools.tokenizing.tokenizer import load_tokenizer
from tests import runs

FOUNDRY = str(Path(__file__).parents[2] / "foundry.yaml")
PAIRS = [{"prompt": f"{n} squared: ", "response": f"={n * n}"} for n in range(8)]
EOS = 256


@pytest.fixture(autouse=True)
def caches(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("sys.path", sys.path.copy())


@pytest.fixture
def pretraining(shards):
    return [f"variables.tokenizer={shards}/tokenizer", "run_dir=run", "save_folder=run/checkpoints", "device=cpu"]


@pytest.fixture
def finetuning(pretraining):
    def overrides(rows, **dataset):
        Path("sft").mkdir(exist_ok=True)
        Path("sft/train.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        dataset = {"hf_name": "json", "hf_kwargs": {"data_dir": "sft"}, "split": "train", "max_seq_len": 32} | dataset
        loader = {"name": "finetuning", "dataset": dataset | {"decoder_only_format": True}}
        return [*pretraining, f"train_loader={json.dumps(loader)}", "eval_loader=${train_loader}"]

    return overrides


def scored(overrides):
    """The targets of each training row."""
    sequences = Sequences(Shards(Job.prepare(load_recipe(FOUNDRY, overrides), World()).train), 32)
    return [row[row >= 0].tolist() for row in sequences[np.arange(len(sequences))]["targets"]]


def test_an_alibi_recipe_trains_on_foundrys_shards_under_its_schedule(pretraining):
    for split in ("train", "val"):
        with MDSWriter(out=f"shards/{split}", columns={"tokens": "ndarray:int32"}, compression="zstd") as out:
            for row in np.array([*runs.TEXT[: 16 * 32].encode()], np.int32).reshape(-1, 32):
                out.write({"tokens": row})
    fit(FOUNDRY, [*pretraining, "model.attn_config.alibi=true", "max_duration=6ba", "scheduler.t_cooldown=2ba"])
    falling = [1 / math.sqrt(1 + step / 2) for step in range(4)]
    assert runs.series("run", "lr") == pytest.approx([0.01 * rate for rate in [*falling, falling[-1] / 2, 0]])
    assert runs.series("run", "val/loss")[-1] < runs.series("run", "train/loss")[0] - 0.5
    assert load_model("run").network.options.positions == "alibi"


def test_shards_of_text_are_tokenized_once(pretraining):
    with MDSWriter(out="shards/train", columns={"text": "str"}) as out:
        for letter in "abcd":
            out.write({"text": letter * 31})
    overrides = [*pretraining, "eval_loader=null"]
    assert scored(overrides) == [[*(letter * 30).encode(), EOS] for letter in "abcd"]
    (manifest,) = Path("cache").rglob("manifest.json")
    written = manifest.stat().st_mtime_ns
    scored(overrides)
    assert [file.stat().st_mtime_ns for file in Path("cache").rglob("manifest.json")] == [written]


def test_each_example_has_a_row_and_long_ones_are_cut_or_left_out(finetuning):
    long = [{"prompt": "p" * 30, "response": "abcd"}, {"prompt": "p" * 40, "response": "lost"}]
    expected = [[*pair["response"].encode(), EOS] for pair in PAIRS]
    assert scored(finetuning(PAIRS + long)) == [*expected, [*b"ab"]]
    assert scored(finetuning(PAIRS[2:], hf_name="sft", hf_kwargs=None)) == expected[2:]
    packed = scored(finetuning(PAIRS, packing_ratio="auto"))
    assert packed == [expected[n] + expected[n + 1] for n in range(0, 8, 2)]


def test_a_chat_is_scored_on_its_last_response_unless_all_are_asked_for(finetuning, shards):
    tokenizer = load_tokenizer(f"{shards}/tokenizer")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }};{% endfor %}"
    tokenizer.save_pretrained("chatty")
    chats = [
        {"messages": [{"role": r, "content": c} for r, c in zip(["user", "assistant"] * 2, "qaQA", strict=True)]}
    ] * 4
    assert scored([*finetuning(chats), "variables.tokenizer=chatty"])[0] == [*b"A;", EOS]
    assert scored([*finetuning(chats, target_responses="all"), "variables.tokenizer=chatty"])[0] == [*b"a;A;", EOS]


def test_other_columns_need_a_preprocessing_function(finetuning):
    rows = [{"q": pair["prompt"], "a": pair["response"]} for pair in PAIRS]
    with pytest.raises(InputError, match=r"example 1: it has q, a.*preprocessing_fn"):
        scored(finetuning(rows))
    Path("shouting.py").write_text("def shout(row): return {'prompt': row['q'], 'response': row['a'] + '!'}")
    assert scored(finetuning(rows, preprocessing_fn="shouting:shout"))[3] == [*b"=9!", EOS]


def test_a_hugging_face_model_is_finetuned_for_epochs_of_examples(finetuning, base):
    model = f"model={{name: hf_causal_lm, pretrained_model_name_or_path: {base('llama')}, init_device: mixed}}"
    fit(FOUNDRY, [*finetuning(PAIRS), model, "max_duration=2"])
    first, second = runs.series("run", "val/loss")
    assert second < first
    assert len(runs.series("run", "train/loss")) == 4


def test_a_plan_tokenizes_no_text_and_is_exact_once_a_run_has(pretraining):
    for split in ("train", "val"):
        with MDSWriter(out=f"shards/{split}", columns={"text": "str"}) as out:
            for _ in range(64):
                out.write({"text": "a" * 127})
    planned = plan(FOUNDRY, pretraining)
    assert not list(Path("cache").rglob("*"))
    assert "not tokenized yet" in planned["assumptions"][0]
    assert planned["steps_per_epoch"] == pytest.approx(64 * 128 / 4 / (4 * 32), rel=0.15)  # at four bytes a token
    scored([*pretraining, "eval_loader=null"])
    assert plan(FOUNDRY, pretraining)["steps_per_epoch"] == 64 * 128 / (4 * 32)
    assert len(list(Path("cache").rglob("manifest.json"))) == 1


def write_mds(folder, columns, rows):
    with MDSWriter(out=folder, columns=columns) as out:
        for row in rows:
            out.write(row)


@pytest.mark.parametrize("id_type", ["int64", "uint16"])
def test_older_shards_hold_their_tokens_as_bytes(pretraining, id_type):
    rows = np.arange(40, 168).reshape(4, 32)
    write_mds("shards/train", {"tokens": "bytes"}, [{"tokens": row.astype(id_type).tobytes()} for row in rows])
    assert scored([*pretraining, "eval_loader=null"]) == rows[:, 1:].tolist()


@pytest.mark.parametrize(("key", "start"), [("eos_token_id", 11), ("bos_token_id", 10)])
def test_the_datasets_token_ids_say_where_documents_meet(pretraining, key, start):
    write_mds("shards/train", {"tokens": "ndarray:int32"}, [{"tokens": np.arange(32, dtype=np.int32)}] * 4)
    job = Job.prepare(
        load_recipe(FOUNDRY, [*pretraining, "eval_loader=null", f"train_loader.dataset.{key}=10"]), World()
    )
    positions = Sequences(Shards(job.train), 32, isolate=True)[np.arange(1)]["positions"]
    assert positions.tolist() == [[*range(start), *range(32 - start)]]


def ids(text):
    return list(text.encode())


@pytest.mark.parametrize(
    ("columns", "stored"),
    [
        ({"prompt": "str", "response": "str"}, lambda p, r: {"prompt": p, "response": r}),
        ({"turns": "json"}, lambda p, r: {"turns": [{"input_ids": ids(p), "labels": ids(r)}]}),
        (
            {"input_ids": "bytes", "labels": "bytes"},
            lambda p, r: {"input_ids": np.int64(ids(p)).tobytes(), "labels": np.int64([*ids(r), EOS]).tobytes()},
        ),
    ],
)
def test_examples_in_mds_shards_score_their_responses(pretraining, columns, stored):
    write_mds("sft/train", columns, [stored(*pair.values()) for pair in PAIRS])
    expected = [[*ids(pair["response"]), EOS] for pair in PAIRS]
    for place in ({"local": "sft"}, {"streams": {"only": {"remote": "sft", "local": "unused"}}}):
        loader = {"name": "finetuning", "dataset": place | {"split": "train", "max_seq_len": 32}}
        assert scored([*pretraining, f"train_loader={json.dumps(loader)}", "eval_loader=null"]) == expected


def test_foundrys_quick_start_ends_in_its_warm_up_and_leaves_a_hugging_face_folder(finetuning, caplog):
    schedule = "scheduler={name: cosine_with_warmup, t_warmup: 100ba, alpha_f: 0.1}"
    saver = "callbacks.hf_checkpointer={save_folder: run/checkpoints, save_interval: 1ba, precision: bfloat16}"
    for _ in range(2):  # and the same command finds the run finished
        fit(FOUNDRY, [*finetuning(PAIRS), schedule, saver, "max_duration=2ba"])
    assert "never reaches its peak" in caplog.text and runs.series("run", "lr") == pytest.approx([1e-4, 2e-4])
    assert "bfloat16" in Path("run/checkpoints/huggingface/ba2/config.json").read_text()
