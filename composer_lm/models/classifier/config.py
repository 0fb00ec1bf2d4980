"""The `model:` keys of `hf_classifier`. Recipes are checked against them before torch is imported."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from composer_lm.models.pretrained import PretrainedByModule
from data_tools.common.errors import did_you_mean

Share = Annotated[float, Field(ge=0, lt=1)]


@dataclass(frozen=True, kw_only=True)
class ClassifierConfig(PretrainedByModule):
    """A text classifier on any Hugging Face encoder or causal model, or on one of your own runs.

    Args:
        vocab_size: The number of token ids in the data.
        max_seq_len: The longest text, in tokens.
        labels: The classes.
        pretrained_model_name_or_path: A name on the hub, a folder, a run or a checkpoint.
        revision: A branch, tag or commit on the hub.
        config_overrides: Values that replace those of a Hugging Face model's configuration.
        trust_remote_code: Run the Python files that come with the model.
        pooling: What stands for a text: the state of its `first` or `last` token, their `mean`, or one learned
            `attention` query for each class. `stock` takes the model's own classification head in place of ours.
            Default: `last` for a causal model, else `mean`.
        hidden_sizes: The head has a Linear, Dropout, perhaps LayerNorm, and GELU for each, and then a Linear.
        dropout: The rate in those layers.
        layer_norm: Whether they have a LayerNorm.
        label_smoothing: The share of each training target that is spread over all classes.
        train: `head` freezes the encoder.
        class_weights: What a row's training loss is multiplied by, for each label; 1 for those left out. `balanced`
            gives every class the same total.
        text_pairs: Whether a row is two texts. The shards decide it.
    """

    vocab_size: PositiveInt
    max_seq_len: PositiveInt
    labels: list[str]
    pretrained_model_name_or_path: str
    revision: str | None = None
    config_overrides: dict[str, Any] | None = None
    trust_remote_code: bool = False
    pooling: Literal["first", "mean", "last", "attention", "stock"] | None = None
    hidden_sizes: tuple[PositiveInt, ...] = ()
    dropout: Share = 0.2
    layer_norm: bool = False
    label_smoothing: Share = 0.0
    train: Literal["all", "head"] = "all"
    class_weights: Literal["balanced"] | dict[str, NonNegativeFloat] | None = None
    text_pairs: bool | None = False  # None for a model from elsewhere, which does not say

    builder = "composer_lm.models.classifier.build"

    def __post_init__(self) -> None:
        if self.hidden_sizes and self.pooling == "stock":
            raise ValueError("`pooling: stock` has its own layers. Remove hidden_sizes, or choose another pooling.")
        for label in self.class_weights if isinstance(self.class_weights, dict) else ():
            if label not in self.labels:
                raise ValueError(
                    f"class_weights names '{label}', which is no label. {did_you_mean(label, self.labels)}"
                )
        if not self.hidden_sizes and (self.layer_norm or self.dropout != ClassifierConfig.dropout):
            raise ValueError("dropout and layer_norm are for the head's hidden layers. Set hidden_sizes, as in [256].")

    @property
    def trains(self) -> str:
        return self.train
