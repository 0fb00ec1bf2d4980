import math
import shutil

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from composer_lm.models.loading.trained import load_model
from composer_lm.workflows.batch import batch_rows
from composer_lm.workflows.export import export
from composer_lm.workflows.score import score
from data_tools.common.errors import InputError
from tests import bases, runs
from tests import post_training as tiny
from tests.post_training import DPO, SGD

ONE_STEP = ["max_duration=1ba", "eval_interval=null", "eval_loader=null"]


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("pairs"), tiny.preferences)


@pytest.fixture(scope="module")
def trained(pairs, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("dpo")
    runs.train(pairs, run_dir, *DPO, "model.dropout=0.2")
    return run_dir


def summed(model, tokenizer, prompt, answer):
    """An answer's log-probability, and its tokens."""
    start = len(tokenizer.encode(prompt))
    ids = torch.tensor([[*tokenizer.encode(prompt + answer), tokenizer.eos_token_id]])
    return -F.cross_entropy(model(ids).logits[0, start - 1 : -1], ids[0, start:], reduction="sum"), ids.size(1) - start


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt2", ["model.isolate_documents=false", "fsdp_config.activation_checkpointing=true"]),
        ("mistral", ["device_train_microbatch_size=3"]),
        ("gemma2", []),  # which holds whole logits
        ("bloom", ["model.isolate_documents=false", "device_train_microbatch_size=5"]),  # which cannot share a prompt
    ],
)
def test_two_steps_equal_the_formula_in_plain_transformers(kind, settings, base, tmp_path):
    shards = tiny.write(tmp_path, tiny.preferences, 8)
    bases.adapt(base(kind), shards, "run", *DPO, *SGD, *ONE_STEP, "max_duration=2ba", *settings)
    load = AutoModelForCausalLM.from_pretrained
    policy, reference = (load(base(kind), attn_implementation="eager") for _ in range(2))
    policy.get_input_embeddings().padding_idx = None
    tokenizer, optimizer = AutoTokenizer.from_pretrained(base(kind)), torch.optim.SGD(policy.parameters(), 0.1)
    for logged in runs.rows("run"):
        scores = {
            (model, side): [summed(model, tokenizer, row["prompt"], row[side]) for row in tiny.preferences(8)]
            for model in (policy, reference)
            for side in ("chosen", "rejected")
        }
        sums = {key: torch.stack([total for total, _ in each]) for key, each in scores.items()}
        chosen, rejected = (0.5 * (sums[policy, s] - sums[reference, s].detach()) for s in ("chosen", "rejected"))
        loss = -(0.9 * F.logsigmoid(chosen - rejected) + 0.1 * F.logsigmoid(rejected - chosen)).mean()
        sft = -0.3 * sums[policy, "chosen"].sum() / sum(count for _, count in scores[policy, "chosen"])
        expected = {"loss": loss, "aux_loss/sft": sft, "reward_chosen": chosen.mean()}
        expected["reward_margin"] = (chosen - rejected).mean()
        for name, value in expected.items():
            assert logged[f"train/{name}"] == pytest.approx(value.item(), rel=1e-3, abs=1e-4), name
        optimizer.zero_grad()
        (loss + sft).backward()
        optimizer.step()
    assert logged["train/preference_accuracy"] == (chosen > rejected).float().mean()
    assert max(float(gap.abs().max()) for gap in tiny.change("run", policy).values()) < 1e-4


def test_it_starts_at_ln_2_despite_dropout_and_learns_the_preference(trained):
    assert runs.series(trained, "train/loss")[0] == pytest.approx(math.log(2), abs=1e-5)
    assert runs.series(trained, "val/preference_accuracy")[-1] == 1
    assert runs.summary(trained)["best"]["metric"] == "val/loss"


def test_the_microbatch_does_not_matter(pairs):
    for size in (8, 3):
        runs.train(pairs, f"by-{size}", *DPO, *SGD, "max_duration=3ba", f"device_train_microbatch_size={size}")
    tiny.assert_close_runs("by-8", "by-3")


def test_a_longer_run_resumes_exactly_without_its_starting_model(pairs, base):
    shutil.copytree(base("llama"), "base")
    settings = [*DPO, "scheduler={name: constant}", "model.peft_config={r: 2, lora_dropout: 0.5}"]
    bases.adapt("base", pairs, "whole", *settings)
    bases.adapt("base", pairs, "parts", *settings, "max_duration=5ba")
    shutil.rmtree("base")
    bases.adapt("base", pairs, "parts", *settings)
    runs.assert_same_run("whole", "parts")
    assert runs.series("whole", "train/loss")[0] == pytest.approx(math.log(2), abs=1e-5)


def test_the_export_gives_our_logits(trained):
    export(str(trained), "exported")
    ids = torch.arange(20)[None]
    ours = load_model(str(trained)).network.logits(ids)
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("exported")(ids).logits, ours)


def test_eval_gives_the_runs_own_metrics_where_it_has_a_reference(trained, pairs, tmp_path, caplog):
    logged = {name: value for name, value in runs.rows(trained)[-1].items() if name.startswith("val/")}
    assert score(str(trained), pairs, which="last") == pytest.approx(logged, abs=1e-5)
    assert "train/perplexity" in score(str(trained), tiny.write(tmp_path, tiny.preferences, 9), "train")
    assert "no reference" in caplog.text


def test_pairs_without_a_reference_are_refused_on_resume(trained, pairs, tmp_path):
    shutil.copytree(trained, "run")
    other = [f"eval_loader.dataset={{local: {tiny.write(tmp_path, tiny.preferences, 9)}, split: train}}"]
    other.append("eval_loader.label=other")
    with pytest.raises(InputError, match="no reference"):
        runs.train(pairs, "run", *DPO, "model.dropout=0.2", "max_duration=12ba", *other)


def test_preference_shards_imply_dpo_and_can_also_be_fine_tuned_on(pairs, caplog):
    runs.train(pairs, "implied", *ONE_STEP)
    assert "the task is DPO" in caplog.text
    assert runs.series("implied", "train/loss") == pytest.approx([math.log(2)], abs=1e-5)
    with pytest.raises(InputError, match="task"):
        runs.train(pairs, "implied", "task.name=causal_lm", "max_duration=2ba")
    runs.train(pairs, "tuned", "task.name=causal_lm", *ONE_STEP)
    assert runs.series("tuned", "train/loss") == pytest.approx([math.log(257)], abs=0.1)


def test_a_trial_scores_only_the_pairs_that_it_trains_on(pairs, caplog):
    runs.train(pairs, "run", *DPO, "fast_dev_run=2")
    assert "16 rows" in caplog.text


def test_batch_shows_both_answers(pairs):
    row = next(batch_rows(runs.GPT, runs.tiny(pairs, "run", *DPO), step=1))
    given = tiny.preferences(59)[row["row"]]
    assert (row["text"], row["rejected"]) == tuple(
        f"{given['prompt']}{given[side]}<|endoftext|>" for side in ("chosen", "rejected")
    )


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("max_seq_len=16", "cannot cut"),
        ("compile_config={}", "another shape"),
        ("algorithms.seq_length_warmup={}", "whole answers"),
        ("task.beta=0", "beta"),
        ("task.label_smoothing=0.5", "label_smoothing"),
        ("task={name: grpo}", "reference answers"),
        ("variables.data_local=TEXT", "chosen"),
    ],
)
def test_what_would_train_wrongly_is_refused(pairs, shards, setting, message):
    with pytest.raises(InputError, match=message):
        runs.train(pairs, "run", *DPO, setting.replace("TEXT", shards))
