import json
from pathlib import Path

import pytest

from composer_lm.recipe.foundry import translation
from composer_lm.recipe.loading import load_recipe
from composer_lm.recipe.places import Place
from composer_lm.recipe.yaml_files import read_yaml

FOUNDRY = str(Path(__file__).parents[1] / "foundry.yaml")


@pytest.fixture(autouse=True)
def afresh(monkeypatch):
    monkeypatch.delenv("RUN_NAME", raising=False)
    translation._report.cache_clear()


def test_our_own_recipes_pass_through_untouched():
    tree = read_yaml(Path("base.yaml"))[0] | {"tokenizer": {"name": "gpt2"}}
    assert translation.from_foundry(tree, tree, Place()) is tree


def test_a_pretraining_recipe_gets_foundrys_defaults_and_a_note_for_each_replaced_key(caplog):
    recipe = load_recipe(FOUNDRY)
    assert (recipe.run_dir, recipe.save_folder) == ("runs/foundry", "./foundry/checkpoints")
    assert (recipe.eval_interval, recipe.save_interval, recipe.precision) == ("1ep", "1000ba", "auto")
    assert (recipe.model["name"], recipe.model["positions"], recipe.fsdp_config.init_device) == (
        "mpt",
        "learned",
        "meta",
    )
    assert recipe.optimizer["param_groups"] == [{"param_str_match": ".", "weight_decay": 1e-4}]
    for key in [
        "attn_impl",
        "loss_fn",
        "model_max_length",
        "pin_memory",
        "drop_last",
        "scheduled_gc",
        "limit_all_gathers",
    ]:
        assert f".{key}" in caplog.text


def test_a_translated_recipe_loads_again_as_it_is(write):
    saved = load_recipe(FOUNDRY).model_dump(mode="json")
    assert load_recipe(write("saved.yaml", json.dumps(saved))).model_dump(mode="json") == saved


def test_an_older_recipes_variables_may_stand_at_the_top():
    recipe = load_recipe(FOUNDRY, ["global_seed=5", "seed=${global_seed}"])
    assert recipe.seed == recipe.variables["global_seed"] == 5


def test_a_hugging_face_model_keeps_foundrys_attention_and_pefts_defaults():
    model = "{name: hf_causal_lm, pretrained_model_name_or_path: x, use_flash_attention_2: true, init_device: mixed}"
    recipe = load_recipe(FOUNDRY, [f"model={model}", "model.peft_config={r: 4, target_modules: [q_proj]}"])
    assert recipe.model == {
        "name": "hf_causal_lm",
        "pretrained_model_name_or_path": "x",
        "isolate_documents": False,
        "peft_config": {"r": 4, "target_modules": ["q_proj"], "lora_alpha": 8},
    }


def test_generation_is_greedy_unless_it_samples():
    for options, temperature in [("{interval: 2ba}", 0), ("{interval: 2ba, do_sample: true}", 1)]:
        callbacks = load_recipe(FOUNDRY, [f"callbacks.generate_callback={options}"]).callbacks
        assert callbacks["generate"]["temperature"] == temperature


@pytest.mark.parametrize(
    ("override", "told"),
    [
        ("icl_subset_num_batches=5", "a `limit`"),
        ("tp_config={strategy: ffn}", "fsdp_config"),
        ("load_path=old/latest-rank0.pt", "Hugging Face folder"),
        ("global_sed=1", "unknown key"),
        ("model.logit_scale=0.5", "not supported"),
        ("model.attn_config.qk_ln=true", "true is not supported"),
        ("model.attn_config.clip_qk=8", "Did you mean 'clip_qkv'?"),
        ("model.attn_config=flash", "Write a mapping"),
        ("model.ffn_config.ffn_type=mb_moe", "mptmlp"),
        ("tokenizer.kwargs.add_bos_token=true", "Save a tokenizer"),
        ("train_loader.name=text_denoising", "text or finetuning"),
        ("train_loader.dataset.max_seq_len=16", "equal"),
        ("train_loader.dataset.batching_method=stratified", "not supported"),
        ("optimizer.name=clip_lion", "decoupled_lionw"),
        ("callbacks.hf_checkpointer.save_folder=null", "required"),
        ("fsdp_config.activation_cpu_offload=true", "activation_checkpointing"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(refusal, override, told):
    message = refusal(FOUNDRY, override)
    assert message.startswith(f"command line: {override.partition('=')[0]}: ")
    assert told in message
