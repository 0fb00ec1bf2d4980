import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from peft import PeftModel
from streaming import LocalDataset
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from composer_lm.models.loading.trained import load_model
from composer_lm.workflows.export import export
from composer_lm.workflows.plan import plan
from composer_lm.workflows.score import score
from data_tools.common.errors import InputError
from data_tools.pipeline import convert
from tests import bases, runs

LORA = "model.peft_config={r: 2}"
FIRST = "algorithms.embeddings_first.duration=7ba"
SWAP = "model.embedding_init=heuristic"
IDS = torch.randint(40, (2, 16), generator=torch.Generator().manual_seed(0))
MISTRAL = runs.ROOT / "recipes/mistral-7b-tight-budget.yaml"


@pytest.fixture(scope="module")
def other_shards(tmp_path_factory):
    return runs.write_corpus(tmp_path_factory.mktemp("other"), tokenizer="chars")


def plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def changed(run_dir, base, which="last"):
    """The kinds of weights that are not bit for bit the base's."""
    before = {f"network.{name}": w for name, w in load_model(base).network.state_dict().items()}
    after = {name.replace(".base_layer", ""): w for name, w in runs.weights(run_dir, which).items()}
    moved = [name for name in before if not torch.equal(before[name], after[name])]
    return {"embeddings" if any(part in name for part in ("wte", "embed", "lm_head")) else "body" for name in moved}


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize(
    "overrides",
    [[], [LORA], [SWAP], [LORA, SWAP], ["model.pretrained=false"], ["algorithms.ema.half_life=2ba"]],
    ids=["whole", "lora", "swapped", "swapped-lora", "from-config", "ema"],
)
def test_every_export_gives_our_logits_under_plain_transformers(base, shards, other_shards, kind, overrides):
    data = other_shards if {SWAP, "model.pretrained=false"} & set(overrides) else shards
    summary = bases.adapt(base(kind), data, "run", *overrides, "max_duration=3ba")
    ours = load_model("run").network.logits(IDS)
    export("run", "merged")
    assert_close(plain("merged")(IDS).logits, ours)
    assert score("merged", data)["val/loss"] == pytest.approx(summary["metrics"]["val/loss"], abs=1e-5)
    eos = AutoTokenizer.from_pretrained("merged").eos_token_id
    for config in (AutoConfig.from_pretrained("merged"), GenerationConfig.from_pretrained("merged")):
        assert (config.eos_token_id, config.pad_token_id) == (eos, eos)
    assert "Trained for 3 steps" in Path("merged/README.md").read_text()
    if LORA in overrides:
        export("run", "adapter", adapter=True)
        stock = plain(base(kind))
        stock.get_input_embeddings().padding_idx = None
        stock.resize_token_embeddings(ours.size(-1), mean_resizing=False)
        assert_close(PeftModel.from_pretrained(stock, "adapter")(IDS).logits, ours)
        assert_close(load_model("adapter").network.logits(IDS), ours)


def test_an_adapter_goes_onto_another_base_of_its_shape(base, shards, tmp_path, s3):
    bases.adapt(base("llama"), shards, "run", LORA, "max_duration=3ba")
    export("run", "adapter", adapter=True)
    other = bases.write_base(tmp_path / "other", "llama", shards, seed=1)
    expected = PeftModel.from_pretrained(plain(other), "adapter")(IDS).logits
    export("adapter", s3, base=other)
    assert_close(load_model(s3).network.logits(IDS), expected)
    bases.adapt(other, shards, "more", "model.pretrained_lora_id_or_path=adapter", "optimizer.lr=0", "max_duration=1ba")
    assert_close(load_model("more").network.logits(IDS), expected)
    with pytest.raises(InputError, match=r"to adapt|does not fit"):
        load_model("adapter", base=base("gpt2"))


def test_a_swap_must_be_asked_for_and_a_resume_needs_no_base(shards, other_shards, tmp_path):
    base = bases.write_base(tmp_path / "base", "gpt2", shards)
    with pytest.raises(InputError, match="embedding_init"):
        bases.adapt(base, other_shards, "run")
    counts = bases.adapt(base, other_shards, "run", SWAP, FIRST)["embedding_init"]
    assert sum(counts.values()) == load_model("run").network.vocab_size
    shutil.rmtree(base)
    resumed = bases.adapt(base, other_shards, "resumed", SWAP, FIRST, "load_path=run", "load_which=5")
    runs.assert_same_run("run", "resumed")
    assert resumed["embedding_init"] == counts


@pytest.mark.faults
def test_frozen_weights_stay_bit_identical_on_ranks_and_after_a_resume(base, shards, tmp_path):
    sharded = ["fsdp_config.activation_checkpointing=true", "fsdp_config.state_dict_type=sharded"]
    cases = {
        "embeddings": ("gpt2", ["model.train=embeddings"], {"embeddings"}),
        "lora": ("llama", [LORA, *sharded], set()),
        "both": (
            "gpt2",
            [LORA, "model.train=adapter_and_embeddings", f"distillation.teacher={base('llama')}"],
            {"embeddings"},
        ),
        "first": ("llama", [FIRST, *sharded], {"embeddings", "body"}),
        "first-ddp": ("gpt2", [FIRST, "fsdp_config=null"], {"embeddings", "body"}),
    }
    launches = [bases.adapting(base(kind), shards, name, *overrides) for name, (kind, overrides, _) in cases.items()]
    again = ["lora", "first", "first-ddp"]
    for name in again:
        kind, overrides, _ = cases[name]
        launches.append(
            bases.adapting(base(kind), shards, f"{name}-2", *overrides, f"load_path={name}", "load_which=5")
        )
    runs.train_on_ranks(2, launches, tmp_path)
    for name, (kind, overrides, moved) in cases.items():
        assert changed(name, base(kind)) == moved
        assert "body" not in changed(name, base(kind), "5")
        one = bases.adapt(base(kind), shards, f"{name}-1", *overrides)
        assert runs.series(name, "train/loss") == pytest.approx(runs.series(f"{name}-1", "train/loss"), abs=1e-4)
        assert (runs.summary(name)["parameters_on_rank_0"] < one["parameters"]) == (name != "first-ddp")
    for name in again:
        runs.assert_same_run(name, f"{name}-2")


@pytest.mark.parametrize("mode", ["hard", "soft, temperature: 2"])
def test_the_distillation_loss_is_its_formula(base, shards, mode):
    teaching = f"distillation={{teacher: {base('llama')}, weight: 0.25, mode: {mode}}}"
    bases.adapt(base("gpt2"), shards, "run", teaching, "max_duration=1ba", "train_loader.dataset.shuffle=false")
    ids = torch.tensor([LocalDataset(shards, "train")[n]["tokens"].tolist() for n in range(8)])
    student, teacher = (plain(base(kind))(ids).logits[:, :-1].flatten(0, 1) for kind in ("gpt2", "llama"))
    p, q = (teacher / 2).softmax(1), (student / 2).softmax(1)
    taught = F.cross_entropy(student, teacher.argmax(1)) if mode == "hard" else 4 * (p * (p / q).log()).sum(1).mean()
    expected = 0.25 * taught + 0.75 * F.cross_entropy(student, ids[:, 1:].flatten())
    assert runs.series("run", "train/loss") == [pytest.approx(expected.item(), abs=1e-5)]
    assert runs.summary("run")["parameters"] == plain(base("gpt2")).num_parameters()


def test_a_teacher_of_another_tokenizer_is_refused(base, other_shards):
    with pytest.raises(InputError, match=r"distillation.teacher: .*another tokenizer"):
        runs.train(other_shards, "run", f"distillation.teacher={base('gpt2')}")


def test_fine_tuning_scores_each_response_given_its_own_prompt_alone(base):
    pairs = [("Two and two?", "Four."), ("Sky?", "Blue"), ("Hi", "Hello there")]
    Path("pairs.jsonl").write_text("".join(json.dumps({"prompt": p, "response": r}) + "\n" for p, r in pairs))
    convert(["pairs.jsonl"], "pairs", tokenizer=base("llama"), seq_len=64, val_fraction=0)
    bases.adapt(base("llama"), "pairs", "run", "max_duration=1ba", "global_train_batch_size=1")
    tokenizer, model, nll, count = AutoTokenizer.from_pretrained(base("llama")), plain(base("llama")), 0, 0
    for prompt, response in pairs:
        ids = torch.tensor([*tokenizer.encode(prompt + response), tokenizer.eos_token_id])
        nll += F.cross_entropy(model(ids[None]).logits[0, len(prompt) - 1 : -1], ids[len(prompt) :], reduction="sum")
        count += len(response) + 1
    assert runs.series("run", "train/loss") == [pytest.approx(nll.item() / count, abs=1e-5)]


def test_whole_documents_are_scored_under_the_models_own_tokenizer(base):
    texts = ["Grüße", runs.TEXT[:100]]
    Path("texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    convert(["texts.jsonl"], "chars", tokenizer="chars", seq_len=8, val_fraction=0)
    tokenizer, model, nll = AutoTokenizer.from_pretrained(base("gpt2")), plain(base("gpt2")), 0
    for text in texts:
        ids = torch.tensor([256, *tokenizer.encode(text), 256])
        for inputs, targets in zip(ids[:-1].split(64), ids[1:].split(64), strict=True):
            nll += F.cross_entropy(model(inputs[None]).logits[0], targets, reduction="sum").item()
    scores = score(base("gpt2"), "chars", "train", documents=True)
    assert scores["train/nll_per_document"] == pytest.approx(nll / 2)
    assert scores["train/bits_per_byte"] == pytest.approx(nll / math.log(2) / 107)
    with pytest.raises(InputError, match="--documents"):
        score(base("gpt2"), "chars", "train")


def test_the_mistral_recipe_is_planned_at_its_size_and_runs_tiny(base, other_shards):
    AutoConfig.for_model("mistral").save_pretrained("mistral-7b")  # transformers' defaults are the 7B model's
    sizes = {"world_size": 4, "gpu_memory": 80, "seq_len": 4096, "vocab_size": 32000}
    planned = plan(MISTRAL, ["variables.model=mistral-7b"], **sizes)
    assert (planned["parameters"], planned["precision"], planned["memory"]["fits"]) == (7_241_732_096, "bf16", True)
    kept = [override for override in runs.tiny(other_shards, "run") if not override.startswith("model.")]
    summary = runs.fit(MISTRAL, [*kept, f"variables.model={base('mistral')}", "optimizer.lr=0.01"])
    first, *_, last = runs.series("run", "val/loss")
    assert last < first and summary["embedding_init"]["copied"] > 0


def test_a_run_from_swapped_weights_exports_the_new_special_ids(base, other_shards):
    bases.adapt(base("gpt2"), other_shards, "first", SWAP, "max_duration=1ba")
    bases.adapt(
        base("gpt2"), other_shards, "second", SWAP, "max_duration=1ba", "load_path=first", "load_weights_only=true"
    )
    export("second", "exported")
    eos = AutoTokenizer.from_pretrained("exported").eos_token_id
    assert plain("exported").config.eos_token_id == plain("exported").generation_config.eos_token_id == eos != 256


def test_a_longer_run_does_not_freeze_again(base, shards):
    settings = ["algorithms.embeddings_first.duration=0.5dur", "save_interval=1ba", "save_num_checkpoints_to_keep=-1"]
    for steps in (2, 6):
        bases.adapt(base("gpt2"), shards, "run", *settings, f"max_duration={steps}ba")
    name = "network.model.transformer.ln_f.weight"
    assert not torch.equal(runs.weights("run", "2")[name], runs.weights("run", "3")[name])
