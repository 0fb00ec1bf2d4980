"""The keys of `peft_config`: those of peft's `LoraConfig`, so that an adapter_config.json can be pasted in."""

from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

# These describe a saved adapter, or follow from the model, so the run sets them itself.
_SET_BY_THE_RUN = (
    "base_model_name_or_path revision auto_mapping peft_version fan_in_fan_out megatron_core qalora_group_size"
)
_NEEDS_DATA = "it needs a pass over the data before training"
_NOT_MERGED = "such an adapter cannot be merged into its base"
_REFUSED = {
    "inference_mode": "nothing would train",
    "layer_replication": _NOT_MERGED,
    "alora_invocation_tokens": _NOT_MERGED,
    "arrow_config": _NOT_MERGED,
    "eva_config": _NEEDS_DATA,
    "corda_config": _NEEDS_DATA,
    "lora_ga_config": _NEEDS_DATA,
    "megatron_config": "the model has no Megatron layers",
    "use_qalora": "it is for GPTQ models",
    "loftq_config": "it replaces the base's weights by a quantisation that training would not use",
}
Names = list[str] | str | None
Settings = dict[str, Any] | None


@dataclass(frozen=True, kw_only=True)
class Lora:
    """Low-rank adapters, in peft's words. By default they go on every linear layer but the head."""

    peft_type: Literal["LORA"] = "LORA"
    task_type: Literal["CAUSAL_LM"] | None = "CAUSAL_LM"
    r: PositiveInt = 8
    lora_alpha: PositiveFloat = 16
    lora_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    target_modules: Names = "all-linear"
    use_rslora: bool = False
    exclude_modules: Names = None
    layers_to_transform: list[NonNegativeInt] | NonNegativeInt | None = None
    layers_pattern: Names = None
    rank_pattern: dict[str, PositiveInt] | None = None
    alpha_pattern: dict[str, PositiveFloat] | None = None
    bias: Literal["none", "all", "lora_only"] = "none"
    lora_bias: bool = False
    use_dora: bool = False
    init_lora_weights: bool | str = True
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[NonNegativeInt] | dict[str, list[NonNegativeInt]] | None = None
    runtime_config: Settings = None
    # Of later versions of peft.
    target_parameters: list[str] | None = None
    ensure_weight_tying: bool = False
    astra_config: Settings = None
    velora_config: Settings = None
    monteclora_config: Settings = None
    kasa_config: Settings = None
    use_bdlora: Settings = None
    # Set by the run.
    base_model_name_or_path: str | None = None
    revision: str | None = None
    auto_mapping: Settings = None
    peft_version: str | None = None
    fan_in_fan_out: bool = False
    megatron_core: str | None = None
    qalora_group_size: int | None = None
    # Refused unless they are empty.
    inference_mode: bool = False
    layer_replication: list[Any] | None = None
    alora_invocation_tokens: list[int] | None = None
    arrow_config: Settings = None
    eva_config: Settings = None
    corda_config: Settings = None
    lora_ga_config: Settings = None
    megatron_config: Settings = None
    use_qalora: bool = False
    loftq_config: Settings = None

    def __post_init__(self) -> None:
        for key, reason in _REFUSED.items():
            if getattr(self, key):
                raise ValueError(f"{key} is not supported, as {reason}. Remove it.")
        if (method := f"{self.init_lora_weights}_config") in _REFUSED:
            raise ValueError(
                f"{self.init_lora_weights} is not supported, as {_REFUSED[method]}. Choose another method."
            )
        if any((self.runtime_config or {}).values()):
            raise ValueError("runtime_config is for an adapter that lies on the CPU while a GPU runs it. Remove it.")

    def for_peft(self) -> dict[str, Any]:
        """The arguments of `LoraConfig`. Those that are left empty are not passed, as an older peft may lack them."""
        skipped = [*_SET_BY_THE_RUN.split(), "runtime_config"]
        given = {field.name: getattr(self, field.name) for field in fields(self) if field.name not in skipped}
        kept = {key: value for key, value in given.items() if value or type(value) is int}
        return kept | {"task_type": "CAUSAL_LM", "init_lora_weights": self.init_lora_weights}
