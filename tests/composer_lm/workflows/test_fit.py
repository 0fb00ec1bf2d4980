import math
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from streaming import LocalDataset

from composer_lm import registry
from composer_lm.models.gpt.config import GPTConfig
from composer_lm.models.loading.trained import load_model
from data_tools.common.errors import InputError
from tests import runs


def plain_batch(shards, split, numbers):
    data = LocalDataset(shards, split)
    ids = torch.tensor(np.stack([data[n]["tokens"] for n in numbers]).astype(np.int64))
    real = torch.arange(32) < torch.tensor([int(data[n]["length"]) for n in numbers])[:, None]
    return ids, ids.masked_fill(~real, -100)[:, 1:]


def test_training_equals_a_plain_torch_loop(shards):
    runs.train(
        shards, "run", "train_loader.dataset.shuffle=false", "train_loader.drop_last=false", "scheduler.t_warmup=2ba"
    )
    torch.manual_seed(17)
    network = GPTConfig(vocab_size=257, max_seq_len=32, d_model=32, n_layers=2).build()
    matrices, vectors = ([p for p in network.parameters() if (p.ndim > 1) == wide] for wide in (True, False))
    optimizer = torch.optim.AdamW(
        [{"params": matrices}, {"params": vectors, "weight_decay": 0}], 1, (0.9, 0.95), 1e-8, 0.1
    )
    losses = []
    for step in range(1, 11):
        factor = step / 2 if step < 2 else 0.1 + 0.9 * (1 + math.cos(math.pi * (step - 2) / 8)) / 2
        for group in optimizer.param_groups:
            group["lr"] = 2e-3 * factor
        first = (step - 1) % 8 * 8
        ids, targets = plain_batch(shards, "train", range(first, min(first + 8, 59)))
        loss = F.cross_entropy(network.logits(ids)[:, :-1].transpose(1, 2), targets)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    assert runs.series("run", "train/loss") == pytest.approx(losses, abs=1e-5)
    assert runs.summary("run")["tokens"] == (59 + 16) * 32


def test_validation_scores_each_real_token_once(shards, finished):
    ids, targets = plain_batch(shards, "val", range(21))
    logits = load_model(str(finished), "last").network.logits(ids)[:, :-1].detach()
    nll = F.cross_entropy(logits.transpose(1, 2), targets, reduction="sum").item()
    scored = 21 * 32 - 7 - 21
    metrics = runs.summary(finished)["metrics"]
    assert metrics["val/loss"] == pytest.approx(nll / scored, abs=1e-5)
    assert metrics["val/perplexity"] == pytest.approx(math.exp(nll / scored), rel=1e-5)
    assert metrics["val/bits_per_byte"] == pytest.approx(nll / math.log(2) / (scored - 1), abs=1e-5)  # EOS is no byte
    assert metrics["val/accuracy"] == (logits.argmax(-1) == targets).sum().item() / scored


def test_the_run_folder_has_one_row_a_step_and_a_summary(finished):
    assert [row["step"] for row in runs.rows(finished)] == list(range(1, 11))
    assert [row["step"] for row in runs.rows(finished) if "val/loss" in row] == [5, 10]
    summary = runs.summary(finished)
    assert (summary["status"], summary["step"], summary["tokens"]) == ("finished", 10, 10 * 8 * 32)
    assert summary["best"]["value"] == min(runs.series(finished, "val/loss"))
    assert yaml.safe_load((finished / "recipe.yaml").read_text())["model"]["vocab_size"] == 257


def test_the_saved_recipe_gives_the_same_run_again(finished):
    runs.fit(finished / "recipe.yaml", ["run_dir=again", "save_folder=again/checkpoints"])
    runs.assert_same_run(finished, "again")


@pytest.mark.parametrize(
    "override",
    [
        "device_train_microbatch_size=1",
        "device_train_microbatch_size=3",
        "device_eval_batch_size=5",
        "train_loader.num_workers=2",
        "fsdp_config.activation_checkpointing=true",
        "max_duration=2560tok",
    ],
)
def test_settings_that_must_not_change_the_result(shards, finished, override):
    runs.train(shards, "run", override)
    for metric in ("train/loss", "grad_norm", "val/loss"):
        assert runs.series("run", metric) == pytest.approx(runs.series(finished, metric), abs=1e-5)


def test_data_and_checkpoints_in_object_storage(finished, s3, tmp_path):
    remote = runs.write_corpus(tmp_path / "text", f"{s3}/shards")
    runs.train(remote, "run", f"save_folder={s3}/run")
    runs.assert_same_run(finished, "run")
    shutil.rmtree("run")
    assert load_model(f"{s3}/run", "5").record.step == 5


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("variables.data_local=nowhere", "composer-lm convert CORPUS --out nowhere"),
        ("global_train_batch_size=64", "59 training rows, fewer than one batch of 64"),
        ("max_seq_len=20", "Use 32 or a divisor"),
        ("max_seq_len=64", "--seq-len 64"),
        ("model.vocab_size=100", "at least 257"),
        ("model.n_heads=5", "multiple of n_heads"),
        ("train_loader.dataset.split=trian", "Did you mean 'train'"),
        ("precision=amp_fp16", "loss scaler needs a GPU"),
        ("optimizer={name: decoupled_adamw, weight_decay: 0.1}", "shrink the weights by 10%"),
        ("algorithms.sam={}", "cannot resume"),
        ("algorithms.low_precision_layernorm={}", "no effect"),
        ("callbacks.early_stopping.monitor=val/los", "Did you mean 'val/loss'"),
    ],
)
def test_what_cannot_work_is_refused(shards, override, message):
    with pytest.raises(InputError, match=message):
        runs.train(shards, "run", override)


@pytest.mark.parametrize("key", ["tokenizer={}/tokenizer", "eval_loader.dataset.local={}"])
def test_shards_of_another_tokenizer_are_refused(shards, tmp_path, key):
    other = runs.write_corpus(tmp_path / "other", tokenizer="chars")
    with pytest.raises(InputError, match="another tokenizer"):
        runs.train(shards, "run", key.format(other))


def test_a_model_that_cannot_be_exported_says_so_before_training(shards, caplog):
    runs.train(shards, "run", "model.norm=layernorm", "max_duration=1ba")
    assert 0 <= caplog.text.index("cannot be exported") < caplog.text.index("step 1/1")


SCHEDULER_OPTIONS = {
    "t_warmup": "512tok",
    "t_0": "3ba",
    "t_scale": "2ba",
    "t_cooldown": "3ba",
    "t_anneal": "0.2dur",
    "gamma": 0.5,
    "milestones": ["0.5dur"],
    "power": 2,
    "step_size": "16sp",
}


@pytest.mark.parametrize("name", registry.schedulers)
def test_every_scheduler_takes_mixed_units(shards, name):
    import inspect

    parameters = inspect.signature(registry.schedulers.load(name)).parameters
    options = {key: value for key, value in SCHEDULER_OPTIONS.items() if key in parameters}
    runs.train(shards, "run", f"scheduler={ {'name': name, **options} }", "eval_loader=null", "save_folder=null")
    rates = runs.series("run", "lr")
    assert len(rates) == 10 and max(rates) <= 2e-3
    assert (len(set(rates)) == 1) == (name == "constant")
    if "t_warmup" in options:
        assert rates[:2] == [1e-3, 2e-3]


@pytest.mark.parametrize(
    ("override", "metric"),
    [
        ("callbacks.lr_monitor={}", "lr-AdamW/group0"),
        ("callbacks.speed_monitor.window_size=2", "throughput/batches_per_sec"),
        ("callbacks.optimizer_monitor={}", "l2_norm/grad/global"),
        ("callbacks.activation_monitor.interval=0.5dur", "activations/rms/block.1"),
        ("callbacks.runtime_estimator={}", "time/remaining_estimate"),
        ("callbacks.system_metrics_monitor={}", "cpu_percentage"),
        ("algorithms.seq_length_warmup.duration=0.5", "seq_length_warmup/length"),
    ],
)
def test_composers_components_report_into_the_metrics(shards, override, metric):
    runs.train(shards, "run", override, "save_folder=null")
    assert any(name.startswith(metric) for row in runs.rows("run") for name in row)


def test_a_callback_can_stop_the_run(shards):
    stopper = "callbacks.threshold_stopper={monitor: val/loss, threshold: 100}"
    summary = runs.train(shards, "run", stopper)
    assert (summary["status"], summary["step"]) == ("stopped_early", 5)


def test_a_users_logger_gets_the_rows_of_the_metrics_file(shards, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import json\n"
        "from composer.loggers import LoggerDestination\n"
        "from composer_lm import registry\n"
        "@registry.loggers.register('copy')\n"
        "class Copy(LoggerDestination):\n"
        "    def __init__(self, to: str): self.to = to\n"
        "    def log_metrics(self, metrics, step=None):\n"
        "        with open(self.to, 'a') as file: print(json.dumps({'step': step, **metrics}), file=file)\n"
    )
    runs.train(shards, "run", "code_paths=[mine.py]", "loggers.copy.to=metrics.jsonl")
    assert runs.rows(tmp_path) == runs.rows("run")
