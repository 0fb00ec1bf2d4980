"""LoRA adapters, through peft: adding, attaching, saving and merging them.

The modules of `modules_to_save` train in place, where peft would train copies. A saved adapter holds them as peft's do.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor, nn

from composer_lm.models.hf.lora_config import Lora
from data_tools.common.errors import InputError, import_extra

SETTINGS = "adapter_config.json"
_PREFIX = "base_model.model."  # what a PeftModel puts before the names


def _peft() -> Any:
    return import_extra("peft", "lora", "LoRA")


@contextmanager
def _explaining(what: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, RuntimeError, TypeError) as error:
        cause = " ".join(str(error).split())[:300].rstrip(".")
        fix = "Upgrade peft" if "unexpected keyword" in cause else "Check that it suits the base model"
        raise InputError(f"{what}: {cause}. {fix}.") from None


def settings(source: Lora | str) -> Any:
    """peft's configuration, from ours or from a saved adapter."""
    if not isinstance(source, str):
        with _explaining("peft refuses model.peft_config"):
            return _peft().LoraConfig(**source.for_peft())
    with _explaining(f"Cannot read the adapter {source}"):
        config = _peft().PeftConfig.from_pretrained(source)
    if config.peft_type != "LORA" or config.layer_replication:
        raise InputError(f"{source} is not a plain LoRA adapter. Merge it into its base with peft, and name that.")
    config.inference_mode = False
    return config


def add(model: Any, config: Any, has_weights: bool = True) -> None:
    """Freeze the model, and add the adapter. Some ways to initialise one need the model's weights."""
    kinds = {name: type(module).__name__ for name, module in model.named_modules()}
    targets = () if isinstance(config.target_modules, str) else config.target_modules or ()
    for target in (*targets, *(config.modules_to_save or ())):
        if not any(_is_named(name, target) for name in kinds):  # peft is content if any one is found
            linear = {name.rpartition(".")[2] for name, kind in kinds.items() if kind in ("Linear", "Conv1D")}
            raise InputError(f"The model has no module '{target}' to adapt. Choose from: {', '.join(sorted(linear))}.")
    config.fan_in_fan_out = "Conv1D" in kinds.values()
    whole, method = _whole_modules(model, config), config.init_lora_weights
    in_place = config.modules_to_save
    config.modules_to_save, config.init_lora_weights = None, method if has_weights else True
    with _explaining("Cannot add the adapter"):
        _peft().inject_adapter_in_model(config, model)
    added = model.peft_config["default"]
    added.modules_to_save, added.init_lora_weights = in_place, method
    for name in whole:
        _unwrap(model, name).requires_grad_()


def _is_named(name: str, target: str) -> bool:
    return f".{name}".endswith(f".{target}")


def _whole_modules(model: Any, config: Any) -> list[str]:
    """The names of the modules that train whole. Tied embeddings stay tied, so naming one end names both."""
    modules = dict(model.named_modules())
    names = [name for name in modules if any(_is_named(name, target) for target in config.modules_to_save or ())]
    ends = [name for name, module in modules.items() if module in _ends(model)]
    return list(dict.fromkeys([*names, *ends])) if _is_tied(model) and set(names) & set(ends) else names


def _unwrap(model: Any, name: str) -> nn.Module:
    """Take any adapter off a module that trains whole."""
    for inner, module in list(model.get_submodule(name).named_modules(prefix=name)):
        if hasattr(module, "base_layer"):
            model.set_submodule(inner, module.base_layer)
    return model.get_submodule(name)


def _ends(model: Any) -> tuple[Any, Any]:
    return model.get_input_embeddings(), model.get_output_embeddings()


def _is_tied(model: Any) -> bool:
    embedding, head = ({id(parameter) for parameter in end.parameters()} if end else set() for end in _ends(model))
    return bool(embedding & head)


def untie(model: Any) -> None:
    """Give the head weights of its own."""
    if _is_tied(model):
        model.set_output_embeddings(copy.deepcopy(model.get_output_embeddings()))
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def read_weights(location: str) -> dict[str, Tensor]:
    with _explaining(f"Cannot read the adapter {location}"):
        return {name.removeprefix(_PREFIX): w for name, w in _peft().load_peft_weights(location, "cpu").items()}


def embedding_names(model: Any) -> list[str]:
    """The names of the embedding's and the head's own weights, without those of any adapter on them."""
    modules = [(name, module) for name, module in model.named_modules() if module in _ends(model)]
    names = [f"{name}.{part}" for name, module in modules for part, _ in module.named_parameters()]
    return [name for name in names if "lora_" not in name and "trainable_tokens_" not in name]


def fit_ends(model: Any, config: Any, weights: dict[str, Tensor]) -> None:
    """peft trains a copy of a tied embedding or head, so a saved adapter may hold only one, or two that differ."""
    tables = [weights.get(name) for name in embedding_names(model) if name.endswith("weight")]
    saved = [table for table in tables if table is not None]
    if config.modules_to_save and saved and not (len(saved) == 2 and saved[0].equal(saved[1])):
        untie(model)


def attach(model: Any, weights: dict[str, Tensor], location: str) -> None:
    """Fill the adapter that `add` made, and the embeddings if the saved one brings them."""
    wanted, state = _own_weights(model), model.state_dict()
    wanted |= {name: state[name] for name in embedding_names(model) if name in weights}
    for name in sorted(wanted | weights):
        theirs, ours = (tuple(each[name].shape) if name in each else "absent" for each in (weights, wanted))
        if theirs != ours:
            misfit = f"{name} is {theirs} there, and {ours} here"
            raise InputError(f"The adapter {location} does not fit: {misfit}. Name another base.")
    with _without_modules_to_save(model):
        _peft().set_peft_model_state_dict(model, weights)


def save(model: Any, folder: Path) -> None:
    """Save the adapter as `PeftModel.from_pretrained` reads it."""
    state, with_embeddings = model.state_dict(), getattr(model.config, "has_own_embeddings", False)
    weights = _own_weights(model) | {name: state[name] for name in embedding_names(model) if with_embeddings}
    save_file(
        {_PREFIX + name: w.clone().contiguous() for name, w in weights.items()}, folder / "adapter_model.safetensors"
    )
    config = copy.copy(model.peft_config["default"])
    config.modules_to_save = _whole_modules(model, config) or None
    config.save_pretrained(folder)


def has_adapter(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


def save_settings(model: Any, folder: Path) -> None:
    if has_adapter(model):
        model.peft_config["default"].save_pretrained(folder)


def merge_obstacle(model: Any) -> str | None:
    if has_adapter(model) and model.peft_config["default"].lora_bias:
        adapted = [module.base_layer for module in model.modules() if hasattr(module, "lora_A")]
        if any(getattr(layer, "bias", None) is None for layer in adapted):
            return "Its layers have no bias to merge lora_bias into. Remove that, or export with --adapter."
    return None


def merge(model: Any) -> Any:
    """Fold any adapter into the weights, in place."""
    if obstacle := merge_obstacle(model):
        raise InputError(obstacle)
    if has_adapter(model) and any(hasattr(end, "base_layer") for end in _ends(model)):
        untie(model)
    for name, module in reversed(list(model.named_modules())) if has_adapter(model) else ():
        if hasattr(module, "token_adapter"):  # its inner adapter has been merged just before
            model.set_submodule(name, module.token_adapter)
        elif hasattr(module, "base_layer"):
            module.merge()
            model.set_submodule(name, module.base_layer)
    vars(model).pop("peft_config", None)
    vars(model.config).pop("has_own_embeddings", None)
    return model


@contextmanager
def _without_modules_to_save(model: Any) -> Iterator[None]:
    config = model.peft_config["default"]
    names, config.modules_to_save = config.modules_to_save, None
    try:
        yield
    finally:
        config.modules_to_save = names


def _own_weights(model: Any) -> dict[str, Tensor]:
    names = _whole_modules(model, model.peft_config["default"])
    whole = {key: w for name in names for key, w in model.get_submodule(name).state_dict(prefix=f"{name}.").items()}
    with _without_modules_to_save(model):
        return _peft().get_peft_model_state_dict(model, save_embedding_layers=False) | whole
