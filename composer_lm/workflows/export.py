"""`export`: a folder that plain transformers loads, or an adapter that plain peft does."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from composer_lm.checkpoints import artifacts
from composer_lm.checkpoints.locating import locate
from composer_lm.models.loading.hf_format import ISOLATED
from composer_lm.models.loading.trained import Trained, load_model
from composer_lm.workflows.export_folder import CARD, ExportFolder
from data_tools.common.errors import InputError
from data_tools.common.ownership import is_among
from data_tools.common.secrets import without_secrets
from data_tools.common.storage import Store


def export(
    model: str,
    out: str,
    which: str | None = None,
    overwrite: bool = False,
    *,
    adapter: bool = False,
    dtype: str = "fp32",
    **loading: Any,
) -> str:
    """Returns the name of what was written. `loading` holds the other arguments of `load_model`."""
    if dtype not in ("fp32", "bf16", "fp16"):
        raise InputError(f"The dtype {dtype} is unknown. Choose bf16, fp16 or fp32.")
    destination = Store(out)
    refuse_if_an_input(destination, [model, loading.get("base")])
    folder = ExportFolder(destination)
    folder.check()
    if folder.holds_an_export and not overwrite:
        raise InputError(f"{out} is not empty: it holds an export. Choose another --out, or pass --overwrite.")
    destination.check_writable()
    trained = load_model(model, which, **loading)
    if adapter and trained.recipe:
        refuse_if_an_input(destination, [trained.recipe["model"].get("pretrained_model_name_or_path")])
    is_in_a_store = trained.record and not model.startswith(artifacts.PREFIX)
    source = Store(locate(model, which).place).parent if is_in_a_store else Store(model)
    return write_export(trained, folder, source, adapter=adapter, dtype=dtype)


def refuse_if_an_input(destination: Store, models: Iterable[str | None]) -> None:
    if is_among(destination, models):
        raise InputError(f"{destination} is not empty: it holds a model that this one is made from. Choose another.")


def write_export(
    trained: Trained,
    folder: ExportFolder,
    source: Store,
    *,
    adapter: bool = False,
    scratch: Path | None = None,
    dtype: str = "fp32",
) -> str:
    """`source` is the folder of checkpoints that the model is from. `scratch` takes the files on their way to a URL."""
    from composer_lm.models.loading.adapter_export import write_adapter
    from composer_lm.models.loading.exports import write_checked

    with folder.staging(scratch) as staged:
        if adapter:
            kind = write_adapter(trained, staged, dtype)
        else:
            kind = write_checked(trained.network, trained.tokenizer, staged, dtype)
        trained.tokenizer.save_pretrained(staged)
        (staged / CARD).write_text(without_secrets(_card(trained, kind, adapter)), encoding="utf-8")
        if trained.network.isolates_documents:
            (staged / ISOLATED).write_text("Trained with packed documents apart. `composer-lm eval` scores it so.\n")
        folder.replace_with(staged, source)
    return kind


def _card(trained: Trained, kind: str, is_adapter: bool) -> str:
    recipe = trained.recipe or {}
    lines = ["---", f"library_name: {'peft' if is_adapter else 'transformers'}", "tags: [composer-lm]", "---", ""]
    lines += [f"# {recipe.get('run_name', kind)}", "", f"A {kind}, exported by composer-lm.", ""]
    if base := recipe.get("model", {}).get("pretrained_model_name_or_path"):
        name = Path(base).name if Path(base).expanduser().exists() else base  # without its place on this machine
        lines.append(f"- Made from `{name}`, whose licence applies")
    if trained.record:
        phases = (phase["global_train_batch_size"] for phase in recipe.get("phases", []))
        sizes = " and then ".join(str(size) for size in (recipe["global_train_batch_size"], *phases) if size)
        batch = f"{sizes} rows of up to {recipe['max_seq_len']} tokens"
        lines.append(f"- Trained for {trained.record.step:,} steps of {batch}, with {recipe['optimizer']['name']}")
    return "\n".join([*lines, ""])
