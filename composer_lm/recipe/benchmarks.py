"""The keys of one benchmark in `icl_tasks`. Most are LLM Foundry's."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from composer_lm.recipe.places import BadKey
from composer_lm.recipe.section import Section
from composer_lm.recipe.yaml_files import read_yaml

MEAN_LABEL = "benchmarks"  # of the mean over all of them
Kind = Literal["multiple_choice", "schema", "language_modeling", "minimal_pairs", "generation_task_with_answers"]
_FOUNDRYS_METRICS = r"^InContextLearning(MultipleChoice|LM|QA|GenerationExactMatch)Accuracy$"


class Generation(Section):
    max_new_tokens: PositiveInt | None = None
    """Default: the longest answer's tokens, and 10 more."""
    do_sample: Literal[False] = False
    """Answers always take the likeliest token."""


class IclTask(Section):
    dataset_uri: Annotated[str, Field(min_length=1)]
    """A JSONL file or URL."""
    label: Annotated[str, Field(pattern=r"^[^/]+$")]
    """What its metrics' names begin with. Default: the file's name, up to its first dot."""
    icl_task_type: Kind | None = None
    """Default: the one that the file's fields imply."""
    num_fewshot: Annotated[list[NonNegativeInt], Field(min_length=1)] = [0]
    """Solved examples before each one. Several numbers give a benchmark each, labelled as in `piqa/5-shot`."""
    fewshot_random_seed: int = 1234
    """Seeds the choice of those, from the rest of the file."""
    limit: PositiveInt | None = None
    """Score only the first so many examples."""
    chat: bool = False
    """Ask each example as a user's turn in the tokenizer's chat template, without `Question:` or delimiters."""
    prompt_string: str = ""
    """Text before everything else."""
    question_prelimiter: str = ""
    """Text before each example."""
    continuation_delimiter: str | None = None
    """Text before each answer. Default: a space, or `\\nAnswer: ` if every example begins with `Question:`."""
    example_delimiter: str = "\n"
    """Text after each solved example."""
    cot_delimiter: str | None = None
    """Text between a `chain_of_thought` and its answer. Default: `\\n#### `, if the file has that field."""
    early_stopping_criteria: list[Annotated[str, Field(min_length=1)]] | None = None
    """Texts that end a generated answer. Default: a line break, or with reasoning an empty line or `\\nQuestion:`."""
    do_normalization: bool = True
    """Compare generated answers without case, punctuation and English articles."""
    generation_kwargs: Generation = Generation()
    """How answers are generated."""
    has_categories: bool = False
    """Take the solved examples from each one's `category`, and score each category too."""
    max_seq_len: Annotated[int, Field(ge=2)] | None = None
    """The most tokens that the model reads, if fewer than it can."""
    batch_size: PositiveInt | None = None
    """The most rows in a forward pass. Default: as many as hold a few thousand tokens."""
    metric_names: list[Annotated[str, Field(pattern=_FOUNDRYS_METRICS)]] = []
    """LLM Foundry's names of its accuracies. Every metric is given in any case."""

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, given: Any) -> Any:
        given = {"dataset_uri": given} if isinstance(given, str) else given
        if isinstance(given, dict) and isinstance(uri := given.get("dataset_uri"), str) and "label" not in given:
            return given | {"label": Path(uri).name.lstrip(".").partition(".")[0]}
        return given

    @field_validator("num_fewshot", "early_stopping_criteria", mode="before")
    @classmethod
    def _one_or_many(cls, given: Any) -> Any:
        return [given] if isinstance(given, int | str) else given

    @field_validator("icl_task_type", mode="before")
    @classmethod
    def _older_name(cls, given: Any) -> Any:
        if given == "code_evaluation":
            raise ValueError("nothing that a model writes is ever run here. Remove this task.")
        return "generation_task_with_answers" if given == "question_answering" else given


def listed_tasks(given: Any) -> Any:
    """`icl_tasks` as a list. As in LLM Foundry, it may name a YAML file that has that key."""
    if isinstance(given, str) and given.lower().endswith((".yaml", ".yml")):
        tree, _ = read_yaml(Path(given).expanduser())
        if not isinstance(tree.get("icl_tasks"), list):
            raise ValueError(f"{given} has no list under `icl_tasks`. Add one.")
        return tree["icl_tasks"]
    return [] if given is None else [given] if isinstance(given, str | dict) else given


def by_label(tasks: Sequence[IclTask]) -> dict[str, tuple[IclTask, int]]:
    """Each task with one number of solved examples, by what its metrics' names begin with."""
    uses = Counter(task.label for task in tasks for _ in task.num_fewshot)
    labelled: dict[str, tuple[IclTask, int]] = {}
    for task, shots in ((each, number) for each in tasks for number in each.num_fewshot):
        label = task.label if uses[task.label] == 1 else f"{task.label}/{shots}-shot"
        if label in labelled or label == MEAN_LABEL:
            raise BadKey("icl_tasks", f"the label '{task.label}' is taken. Give each task a `label` of its own.")
        labelled[label] = task, shots
    return labelled
