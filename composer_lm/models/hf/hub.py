"""Configurations and weights from the Hugging Face hub or a folder, with each failure as one message."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from composer_lm import compat
from data_tools.common.errors import InputError, did_you_mean
from data_tools.tokenizing.tokenizer import load_tokenizer

_LONGEST_CONTEXT = 1 << 20  # for a model that names no limit


def context_of(config: Any) -> int:
    """The most tokens that a model reads at once."""
    text = config.get_text_config()
    limits = (getattr(text, name, None) for name in ("max_position_embeddings", "max_seq_len", "max_target_positions"))
    return next((limit for limit in limits if limit and limit > 0), _LONGEST_CONTEXT)


def towers(model: Any) -> list[torch.nn.Module]:
    """A model's parts for images and sound, which text never reaches."""
    parts = [getattr(model.config, name, None) for name in ("vision_config", "audio_config")]
    configs = {type(part) for part in parts if part is not None} - {dict}
    return [module for module in model.modules() if type(getattr(module, "config", None)) in configs]


def is_encoder(config: Any) -> bool:
    return config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES


def rebuilt(kind: Any, folder: Path, made_from: str, trust_remote_code: bool, attention: str | None = None) -> Any:
    """The model whose configuration a checkpoint holds, with uninitialised weights."""
    hub = HubModel(str(folder), trust_remote_code=trust_remote_code, attention=attention)
    config = hub.config()
    if trust_remote_code:
        config.name_or_path = made_from  # where the model's code is looked for
    return hub.new(kind, config, is_initialised=False)


def _with_one_text_config(model: Any) -> Any:
    """A nested model's layers may have been given a copy of its text configuration. A change must reach them."""
    text = model.config.get_text_config()
    for name in [name for name, part in vars(model.config).items() if part is text]:
        held = (module.config for module in model.modules() if type(getattr(module, "config", None)) is type(text))
        setattr(model.config, name, next(held, text))
    return model


@dataclass(frozen=True)
class HubModel:
    name: str
    revision: str | None = None
    trust_remote_code: bool = False
    attention: str | None = None  # transformers' `attn_implementation`
    folder: str | None = None  # a copy to read in its place
    is_model_type: bool = False  # whether the name is that of an architecture, with its default configuration

    def __post_init__(self) -> None:
        if self.revision and Path(self.location).is_dir():
            raise InputError(f"{self.name} is a folder, which has no revisions. Remove `revision`.")

    def config(self, overrides: dict[str, Any] | None = None) -> Any:
        folder = Path(self.location)
        if self.is_model_type and self.name not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            guess = did_you_mean(self.name, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
            raise InputError(f"transformers has no causal model_type '{self.name}'. {guess}")
        if not self.is_model_type and folder.is_dir() and not (folder / "config.json").exists():
            raise InputError(
                f"{self.name} holds no config.json, so it is not a Hugging Face model. If it is an adapter, "
                f"make one with `composer-lm export {self.name} --out DIR`, and name that."
            )
        with self._explaining():
            if self.is_model_type:
                config = AutoConfig.for_model(self.name)
            else:
                config = AutoConfig.from_pretrained(self.location, **self._options)
            if not overrides:
                return config
            values = self._overridden(config, overrides)
            return type(config).from_dict(values | {"name_or_path": config.name_or_path})  # derived values follow

    def _overridden(self, config: Any, overrides: dict[str, Any]) -> dict[str, Any]:
        """A setting that only a nested text configuration has goes to that one."""
        # An architecture's defaults are left out, so that those that follow from others, such as head_dim, do so anew.
        values, text = {} if self.is_model_type else config.to_diff_dict(), config.get_text_config()
        nested = {key: value for key, value in overrides.items() if hasattr(text, key) and key not in vars(config)}
        if nested and (place := next((name for name, part in vars(config).items() if part is text), None)):
            values[place] = self._overridden(text, nested)
            overrides = {key: value for key, value in overrides.items() if key not in nested}
        for key, value in overrides.items():
            if key.lstrip("_") == "attn_implementation":
                raise InputError(f"{key} is not a part of {self.name}'s configuration. Set model.attn_implementation.")
            if not hasattr(config, key):
                known = config.to_dict() | text.to_dict()
                raise InputError(f"{self.name} has no setting '{key}'. {did_you_mean(key, known)}")
            key = config.attribute_map.get(key, key)
            is_merged = isinstance(value, dict) and isinstance(values.get(key), dict)
            if isinstance(getattr(config, key), float) and type(value) is int:
                value = float(value)  # newer configurations check their types
            values[key] = values[key] | value if is_merged else value
        return values

    def tokenizer(self) -> Any:
        return load_tokenizer(self.location, self.revision)

    def new(self, kind: Any, config: Any, *, is_initialised: bool = True) -> Any:
        """A model with new weights. `kind` is one of transformers' Auto classes."""
        text = config.get_text_config()
        if getattr(compat.class_for(kind, config), "config_class", None) is type(text):
            config = text  # as `from_pretrained` does for Llama 4, whose causal model is its text part
        with self._explaining(), nullcontext() if is_initialised else compat.no_init_weights():
            model = kind.from_config(
                config, trust_remote_code=self.trust_remote_code, torch_dtype=torch.float32, **self._attending
            )
        model.tie_weights()
        return _with_one_text_config(model)

    def load(self, kind: Any, config: Any, dtype: Any, may_lack: str = "^$") -> Any:
        """transformers fills missing weights at random. Only those whose names match `may_lack` may be made so."""
        options = {"output_loading_info": True, **self._options, **self._attending}
        read = partial(kind.from_pretrained, self.location, config=config, torch_dtype=dtype, **options)
        with self._explaining():
            try:
                model, found = read(ignore_mismatched_sizes=may_lack != "^$")  # which Bamba and others cannot load with
            except RuntimeError as error:
                if "mismatch" not in str(error):
                    raise
                model, found = read(ignore_mismatched_sizes=True)
        drawn = [*found["missing_keys"], *(key if isinstance(key, str) else key[0] for key in found["mismatched_keys"])]
        if missing := sorted(name for name in drawn if not re.search(may_lack, name)):
            raise InputError(
                f"{self.name} has no weights that fit {missing[0]} and {len(missing) - 1} more, so it is not a whole "
                f"{type(model).__name__}. Choose another model, or check config_overrides."
            )
        for weight in model.parameters():
            # A CPU's small products round by their operands' alignment, and a resumed run's weights are aligned.
            if weight.is_cpu and weight.data_ptr() % 64:
                weight.data = weight.data.clone()
        return _with_one_text_config(model)

    @property
    def location(self) -> str:
        place = self.folder or self.name
        return str(Path(place).expanduser()) if place.startswith("~") else place

    @property
    def _attending(self) -> dict[str, str]:
        return {"attn_implementation": self.attention} if self.attention else {}

    @property
    def _options(self) -> dict[str, Any]:
        return {"revision": self.revision or "main", "trust_remote_code": self.trust_remote_code}

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # the libraries raise anything from OSError to classes of their own
            cause = " ".join(" ".join(str(error).strip().splitlines()[:2]).split()).rstrip(".")[:300]
            if "trust_remote_code" in str(error):
                raise InputError(
                    f"{self.name} comes with code of its own. If you trust it, set model.trust_remote_code=true in a "
                    "recipe, or pass --trust-remote-code."
                ) from None
            fix = "Check the name, the network and any config_overrides, and set HF_TOKEN if it is gated."
            raise InputError(f"Cannot load the model {self.name}: {cause}. {fix}") from None
