"""Recognising a Foundry recipe, and translating its top-level keys."""

import logging
import os
import re
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

from composer_lm.recipe.benchmarks import listed_tasks
from composer_lm.recipe.foundry import training
from composer_lm.recipe.foundry.loaders import translate_loaders
from composer_lm.recipe.foundry.models import translate_model, translate_tokenizer
from composer_lm.recipe.foundry.section import SPEED_ONLY, Section
from composer_lm.recipe.places import Place
from composer_lm.recipe.schema import Recipe

log = logging.getLogger(__name__)

Tree = dict[str, Any]
FROM_FOUNDRY = "from_llm_foundry"  # the variable that marks a translated recipe


def from_foundry(tree: Tree, written: Tree, root: Place) -> Tree:
    """`tree` in our keys, or itself if it is not Foundry's. `written` is the same with its interpolations."""
    if not _is_foundrys(Section(tree, root)):
        return tree
    top = Section(deepcopy(tree), root)
    if top.values.get("variables") is None:
        top.values["variables"] = {}
    (top / "variables").values[FROM_FOUNDRY] = True
    _name(top)
    _schedule(top)
    _checkpoints(top)
    _machine(top)
    translate_model(top)
    translate_tokenizer(top / "tokenizer")
    translate_loaders(top)
    training.translate_optimizer(top / "optimizer")
    training.translate_hf_checkpointer(top)
    training.translate_callbacks(top / "callbacks")
    training.translate_loggers(top / "loggers")
    training.translate_fsdp(top / "fsdp_config")
    _variables(top, written)
    notes = [f"  {', '.join(keys)}: {text}." for text, keys in top.notes.items()]
    _report("\n".join([f"Reading {root.origin} as a recipe of LLM Foundry's.", *notes]))
    return top.values


def _is_foundrys(top: Section) -> bool:
    """Whether a recipe is Foundry's: it has a tokenizer's `name`, and a key or a name that ours never have."""
    loader = top / "train_loader"
    return "name" in (top / "tokenizer").values and (
        "max_seq_len" in (loader / "dataset").values
        or loader.values.get("name") == "finetuning"
        or (top / "model").values.get("name") == "mpt_causal_lm"
    )


@cache  # a recipe may be loaded many times over, as by a sweep
def _report(notes: str) -> None:
    log.warning(notes)


def _name(top: Section) -> None:
    values, is_blank = top.values, top.values.get("run_name") is None
    if is_blank:
        values["run_name"] = os.environ.get("RUN_NAME") or Path(top.place.origin).stem
    for key in ("run_dir", "save_folder", "load_path"):
        if isinstance(path := values.get(key), str):
            if is_blank:  # as ${run_name} has been filled in
                path = re.sub(r"(?<![^/])None(?![^/])", "{run_name}", path)
            values[key] = training.with_run_name(path, values["run_name"])


def _schedule(top: Section) -> None:
    values = top.values
    _benchmarks(top)
    top.only("Set train_loader.dataset.epoch_size instead.", train_subset_num_batches=-1)
    top.only("A loss is always the mean over a batch's tokens. Remove it.", accumulate_train_batch_on_tokens=True)
    top.default(eval_interval=1, test_checkpoint="auto" if values.get("test_loader") else "none")
    if not (values.get("eval_loader") or values.get("icl_tasks")):
        del values["eval_interval"]
        if values.pop("eval_first", False):
            top.note("eval_first", "left out: there is no eval_loader")
    elif values["eval_interval"] == 0:
        top.replace("eval_interval", "replaced by one evaluation, at the end")
    for key in ("max_duration", "eval_interval", "save_interval", "console_log_interval"):
        if type(values.get(key)) is int:
            values[key] = f"{values[key]}ep"


def _benchmarks(top: Section) -> None:
    top.replace("eval_gauntlet", "replaced by one centred mean over all the tasks")
    top.only("Give each task a `limit` on its examples instead.", icl_subset_num_batches=-1)
    if length := top.values.pop("icl_seq_len", None):
        with (top.place / "icl_tasks").blamed_for(ValueError):
            tasks = listed_tasks(top.values.get("icl_tasks"))
        top.values["icl_tasks"] = [{"max_seq_len": length} | task if isinstance(task, dict) else task for task in tasks]


def _checkpoints(top: Section) -> None:
    values = top.values
    top.replace("save_filename save_latest_filename", "replaced by this trainer's names for checkpoints")
    top.replace("only_composer_checkpoint spin_dataloaders", SPEED_ONLY)
    top.only("Remove it, and run `composer-lm export`.", save_weights_only=False)
    if values.get("only_hf_checkpoint"):
        top.replace("only_hf_checkpoint", "left out: the export is made from a checkpoint, so those are saved too")
        exporter = {"hf_checkpointer": {"save_folder": values.get("save_folder")}}
        values["callbacks"] = exporter | (top / "callbacks").values
    values.pop("only_hf_checkpoint", None)
    top.only(load_strict_model_weights=True, load_ignore_keys=None, save_ignore_keys=None)
    if re.search(r"\.pt(\.symlink)?$|\{rank\}", str(values.get("load_path"))):
        raise (top.place / "load_path").error(
            "LLM Foundry's checkpoints cannot be loaded. Convert this one to a Hugging Face folder there, and name "
            "that in hf_causal_lm."
        )
    if not values.get("load_path") and values.pop("load_weights_only", False):
        top.note("load_weights_only", "left out: there is no load_path")
    if values.get("save_folder") == f"{values.get('run_dir')}/checkpoints" and "save_interval" not in values:
        top.default(save_num_checkpoints_to_keep=1)  # Foundry would have saved none
    top.default(save_interval="1000ba", autoresume=not values.get("save_overwrite"))


def _machine(top: Section) -> None:
    top.replace("progress_bar log_to_console python_log_level log_config", "replaced by this trainer's console")
    top.replace(
        "max_split_size_mb expandable_segments cuda_load_lazy",
        "left out: set PYTORCH_CUDA_ALLOC_CONF or CUDA_MODULE_LOADING in the environment",
    )
    top.only("Shard with fsdp_config instead.", tp_config=None)
    if top.values.get("precision") == "amp_bf16":
        top.replace("precision", "replaced by auto: amp_bf16 on a GPU that has it, amp_fp16 on another, fp32 on a CPU")
    (top / "profiler").only("Write `profiler: {skip: 5, steps: 3}` instead.", schedule=None, json_trace_handler=None)


def _variables(top: Section, written: Tree) -> None:
    """Move the variables that older recipes keep at the top level into `variables`."""
    top.replace("flatten_metadata", SPEED_ONLY)
    read = {"metadata", *re.findall(r"\$\{(\w+)", str(written))}
    for key in [key for key in top.values if key in read and key not in Recipe.model_fields]:
        (top / "variables").values[key] = top.values.pop(key)
        top.note(key, "kept under `variables`")
