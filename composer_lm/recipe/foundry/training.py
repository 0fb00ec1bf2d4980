"""Foundry's optimizers, callbacks, loggers and `fsdp_config`."""

import re

from composer_lm.recipe.foundry.section import SPEED_ONLY, Section

_WEIGHT_DECAYS = {"decoupled_adamw": 1e-5, "decoupled_lionw": 0.0}
_CALLBACK_FIXES = {
    "mono_checkpoint_saver": "Set fsdp_config.state_dict_type: full instead.",
    "load_checkpoint": "Set load_path instead.",
    "run_timeout": "Set max_wall_time instead.",
    "global_lr_scaling": "Change optimizer.lr instead, which a resumed run takes up.",
    "kill_loss_spike": "Remove it. A loss that is not finite always stops the run.",
    "curriculum_learning": "Train one run for each stage, and join them with load_path.",
    "dataset_swap": "Start a run on the new data with load_path.",
    "async_eval": "Remove it, and score an export with lm-evaluation-harness.",
    **dict.fromkeys(["layer_freezing", "fdiff_metrics", "eval_output_logging", "env_logging"], "Remove it."),
    **dict.fromkeys(["loss_perp_v_len", "mbmoe_tok_per_expert"], "Remove it."),
}


def translate_optimizer(optimizer: Section) -> None:
    name = optimizer.values.get("name")
    if name in ("adalr_lion", "clip_lion", "no_op"):
        raise (optimizer.place / "name").error(f"{name} is not supported. Choose decoupled_lionw or decoupled_adamw.")
    optimizer.only("Give those parameters `lr: 0` and `weight_decay: 0` in param_groups.", disable_grad=None)
    if name not in list(_WEIGHT_DECAYS):
        return
    optimizer.only(amsgrad=False)
    optimizer.default(lr=1e-3 if name == "decoupled_adamw" else 1e-4, weight_decay=_WEIGHT_DECAYS[str(name)])
    groups, decay = optimizer.values.get("param_groups") or [], optimizer.values["weight_decay"]
    if groups:
        optimizer.note("param_groups", "matched against this model's names for its parameters, which may differ")
    if decay and isinstance(groups, list) and all(isinstance(group, dict) for group in groups):
        # Foundry decays biases and norms too, which we do only for a group that says so.
        groups = [*groups, {"param_str_match": "."}]
        optimizer.values["param_groups"] = [{"weight_decay": decay} | group for group in groups]


def translate_callbacks(callbacks: Section) -> None:
    for name in (name for name in callbacks.values if name in _CALLBACK_FIXES):
        raise (callbacks.place / name).error(f"this callback is not supported. {_CALLBACK_FIXES[name]}")
    callbacks.replace("scheduled_gc", SPEED_ONLY)
    (callbacks / "optimizer_monitor").replace("log_optimizer_metrics", "replaced by the norms of weights and gradients")
    if "generate_callback" in callbacks.values:
        generate = callbacks.take("generate_callback")
        generate.replace("batch_size use_cache", SPEED_ONLY)
        if isinstance(generate.values.get("interval"), int):
            generate.values["interval"] = f"{generate.values['interval']}ep"
        if generate.values.pop("do_sample", False):
            generate.default(temperature=1.0, top_k=50)
        else:
            generate.replace("temperature top_k top_p", SPEED_ONLY)
            generate.default(temperature=0)
        callbacks.values["generate"] = generate.values


def translate_hf_checkpointer(top: Section) -> None:
    """Turn Foundry's `hf_checkpointer` into the export at the end of the run, in the folder of its last one."""
    if "hf_checkpointer" not in (top / "callbacks").values:
        return
    saver = (top / "callbacks").take("hf_checkpointer")
    saver.drop_nulls()
    if not isinstance(folder := saver.values.pop("save_folder", None), str):
        raise (saver.place / "save_folder").error("this key is required. Add it.")
    saver.replace("save_interval", "replaced by one export, at the end. `composer-lm export --which N` makes others")
    saver.replace("overwrite", "replaced: a run replaces only its own export")
    saver.replace("flatten_imports register_wait_seconds", SPEED_ONLY)
    saver.only(
        "Register the export with MLflow yourself.", mlflow_registered_model_name=None, final_register_only=False
    )
    saver.replace("mlflow_logging_config", "left out: no model is registered")
    dtype = saver.choose("precision", {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}, "float32")
    steps = re.fullmatch(r"(\d+)ba", str(top.values.get("max_duration")))
    name = str(saver.values.pop("huggingface_folder_name", "ba{batch}"))
    path = f"{folder.rstrip('/')}/huggingface/{name.replace('{batch}', steps[1]) if steps else name}"
    path = re.sub(r"(ba|ep)?\{\w+\}", "final", with_run_name(path, top.values["run_name"]))
    saver.finish()
    saver.note("save_folder", f"replaced by export_folder: {path}")
    top.default(export_folder=path, export_dtype=dtype, export_which="last")


def with_run_name(path: str, run_name: object) -> str:
    return path.replace("{run_name}", str(run_name))


def translate_loggers(loggers: Section) -> None:
    if "mosaicml" in loggers.values:
        raise (loggers.place / "mosaicml").error("this logger is not supported. Remove it.")
    for name in ("inmemory", "in_memory_logger"):
        if name in loggers.values:
            loggers.values["in_memory"] = loggers.values.pop(name)


def translate_fsdp(fsdp: Section) -> None:
    fsdp.drop_nulls()
    fsdp.replace(
        "activation_checkpointing_reentrant limit_all_gathers verbose use_orig_params sync_module_states "
        "backward_prefetch backward_prefetch_limit forward_prefetch forward_prefetch_limit load_monolith_rank0_only",
        SPEED_ONLY,
    )
    fsdp.replace("sharded_ckpt_prefix_dir", "replaced by this trainer's names for checkpoints")
    fsdp.only("Set activation_checkpointing alone, or cpu_offload.", activation_cpu_offload=False)
    fsdp.only(auto_wrap=True, keep_low_precision_grads=False, te_checkpoint_wrapper=False, te_shard_fp8_weight=False)
    fsdp.only(ignored_modules=None, process_group=None, load_planner=None, save_planner=None)
    for key in ("sharding_strategy", "mixed_precision"):
        if isinstance(fsdp.values.get(key), str):
            fsdp.values[key] = fsdp.values[key].upper()
    if fsdp.values.get("data_parallel_shard_degree") == -1:
        del fsdp.values["data_parallel_shard_degree"]
    if "data_parallel_shard_degree" in fsdp.values:
        fsdp.replace("data_parallel_replicate_degree", "replaced by the ranks over data_parallel_shard_degree")
    fsdp.only("Set data_parallel_shard_degree with HYBRID_SHARD instead.", data_parallel_replicate_degree=1)
