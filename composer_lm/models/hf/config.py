"""The `model:` keys of `hf_causal_lm`. Recipes are checked against them before torch is imported."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import PositiveInt

from composer_lm.models.embedding_init.options import Focus, Method, Wechsel
from composer_lm.models.hf.lora_config import Lora
from composer_lm.models.pretrained import PretrainedByModule


@dataclass(frozen=True, kw_only=True)
class HFCausalConfig(PretrainedByModule):
    """Any Hugging Face causal language model.

    Args:
        vocab_size: The number of token ids in the data.
        max_seq_len: The longest context, in tokens.
        pretrained_model_name_or_path: A name on the hub, a folder, a URL, or one of your runs or checkpoints.
        revision: A branch, tag or commit on the hub.
        pretrained: If false, only its configuration is read, and it gets new weights and the data's vocabulary.
        config_overrides: Values that replace those of its configuration.
        trust_remote_code: Run the Python files that come with the model.
        isolate_documents: Keep attention inside each of a row's documents, and count positions from its start.
        embedding_init: How to make embeddings for the data's tokenizer. Required if that is not the model's.
        focus: The options of that method.
        wechsel: The options of that method.
        peft_config: LoRA adapters to add, by the keys of peft's `LoraConfig`. Its defaults hold, but for `lora_alpha`
            (16) and `target_modules` (`all-linear`).
        pretrained_lora_id_or_path: A saved adapter to attach instead.
        train: What trains; the embeddings include an untied head. Default: `all`, or if there is an adapter, that, with
            the embeddings if they are new.
        attn_implementation: `eager` is the model's own plain attention. All the others mean torch's fused kernels,
            which are the default where the model can take them.
        load_in_4bit: QLoRA: keep the frozen linear layers of the blocks in 4 bits.
        model_type: With `pretrained: false`, in place of a name: an architecture of transformers, such as `mixtral`.
            Its default configuration is the one that `config_overrides` changes.
    """

    vocab_size: PositiveInt
    max_seq_len: PositiveInt
    pretrained_model_name_or_path: str = ""
    revision: str | None = None
    pretrained: bool = True
    config_overrides: dict[str, Any] | None = None
    trust_remote_code: bool = False
    isolate_documents: bool = True
    embedding_init: Method | None = None
    focus: Focus | None = None
    wechsel: Wechsel | None = None
    peft_config: Lora | None = None
    pretrained_lora_id_or_path: str | None = None
    train: Literal["all", "embeddings", "adapter", "adapter_and_embeddings"] | None = None
    attn_implementation: Literal["eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3"] | None = (
        None
    )
    load_in_4bit: bool = False
    model_type: str | None = None

    builder = "composer_lm.models.loading.base_model"

    def __post_init__(self) -> None:
        if bool(self.pretrained_model_name_or_path) == bool(self.model_type):
            raise ValueError(
                "it requires pretrained_model_name_or_path or, for a new model, model_type. Give one of them."
            )
        if self.model_type and (self.pretrained or self.revision):
            raise ValueError("a model_type has neither weights nor revisions. Set pretrained: false, and no revision.")
        for method in ("focus", "wechsel"):
            if getattr(self, method) and self.embedding_init != method:
                raise ValueError(f"`{method}` has no effect without embedding_init: {method}. Set that, or remove it.")
        if self.embedding_init and not self.pretrained:
            raise ValueError("with pretrained: false, there are no embeddings to start from. Remove embedding_init.")
        if self.peft_config and self.pretrained_lora_id_or_path:
            raise ValueError("a saved adapter has its own settings. Remove peft_config.")
        if self.embedding_init and self.pretrained_lora_id_or_path:
            raise ValueError("a saved adapter was made for other embeddings. Merge it with `export`, and name that.")
        if self.load_in_4bit and not (self.has_adapter and self.pretrained):
            raise ValueError(
                "weights in 4 bits cannot train, so load_in_4bit needs a pretrained model and a peft_config."
            )
        if self.train and self.train.startswith("adapter") != self.has_adapter:
            fix = "Choose adapter or adapter_and_embeddings" if self.has_adapter else "Add a peft_config"
            raise ValueError(f"train: {self.train} does not suit this model's adapters. {fix}.")

    @property
    def has_adapter(self) -> bool:
        return bool(self.peft_config or self.pretrained_lora_id_or_path)

    @property
    def trains(self) -> str:
        with_adapter = "adapter_and_embeddings" if self.embedding_init else "adapter"
        return self.train or (with_adapter if self.has_adapter else "all")
