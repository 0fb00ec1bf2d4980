"""A benchmark, and the texts that its examples put before the model."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle

import xxhash

from composer_lm.data.benchmarks.examples import GENERATED, Example, read_examples
from composer_lm.recipe.benchmarks import IclTask, Kind, by_label
from data_tools.common.errors import InputError

_FOR_GENERATION = ("cot_delimiter", "early_stopping_criteria", "do_normalization", "generation_kwargs")
_DELIMITERS = ("continuation_delimiter", "example_delimiter")


@dataclass(frozen=True)
class Benchmark:
    label: str
    task: IclTask
    shots: int
    kind: Kind
    all_examples: list[Example]  # the solved ones are drawn from these, whatever the limit

    @cached_property
    def examples(self) -> list[Example]:
        return self.all_examples[: self.task.limit]

    @cached_property
    def fingerprint(self) -> str:
        asked = [(each.options, each.gold, each.aliases, each.reasoning, each.category) for each in self.all_examples]
        settings = self.task.model_dump(exclude_defaults=True, exclude={"dataset_uri", "num_fewshot", "batch_size"})
        return xxhash.xxh3_128_hexdigest(ascii((asked, settings, self.shots)))

    @cached_property
    def cot_delimiter(self) -> str:
        """The text between reasoning and its answer. Empty if the answers come without reasoning."""
        if self.task.cot_delimiter is not None:
            return self.task.cot_delimiter
        return "\n#### " if any(example.reasoning for example in self.all_examples) else ""

    def prompts(self) -> Iterator[list[tuple[str, str]]]:
        """For each example, each option's whole context and its continuation."""
        for number, example in enumerate(self.examples):
            solved = ("".join(self._written(shot, shot.gold)) for shot in self._shots_for(number))
            before = self.task.prompt_string + "".join(text + self.task.example_delimiter for text in solved)
            written = (self._written(example, option) for option in range(len(example.options)))
            yield [_cut_before_space(before + context, continuation) for context, continuation in written]

    def chats(self) -> Iterator[tuple[list[dict[str, str]], list[str]]]:
        """For each example, the messages that ask it, and each option's answer."""
        for number, example in enumerate(self.examples):
            texts = [text for shot in self._shots_for(number) for text in self._as_turns(shot, shot.gold)]
            texts.append(self._as_turns(example, 0)[0])
            texts[0] = self.task.prompt_string + texts[0]
            messages = [{"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), texts)]
            yield messages, [self._as_turns(example, option)[1] for option in range(len(example.options))]

    def _as_turns(self, example: Example, option: int) -> tuple[str, str]:
        question = example.options[option][0].removeprefix("Question:").strip()
        return self.task.question_prelimiter + question, self._written(example, option)[1].lstrip()

    def _written(self, example: Example, option: int) -> tuple[str, str]:
        """An option's context and continuation. White space that the example has is not doubled by the delimiter."""
        context, continuation = example.options[option]
        delimiter = self._delimiter
        if context[-1:].isspace():
            delimiter = delimiter.removeprefix(context[-1])
        if continuation.startswith(" "):
            delimiter = delimiter.removesuffix(" ")
        if example.reasoning and self.cot_delimiter:
            continuation = example.reasoning + self.cot_delimiter + continuation
        return self.task.question_prelimiter + context + delimiter, continuation

    @cached_property
    def _delimiter(self) -> str:
        if self.task.continuation_delimiter is not None:
            return self.task.continuation_delimiter
        contexts = (self.task.question_prelimiter + example.options[0][0] for example in self.all_examples)
        are_open = all(text.startswith("Question:") and not text.rstrip().endswith("Answer:") for text in contexts)
        return "\nAnswer: " if are_open else " "

    def _shots_for(self, number: int) -> list[Example]:
        if not self.shots:
            return []
        rng = random.Random(f"{self.task.fewshot_random_seed} {number}")
        drawn = rng.sample(self.categories[self.all_examples[number].category], self.shots + 1)
        return [self.all_examples[other] for other in drawn if other != number][: self.shots]

    @cached_property
    def categories(self) -> dict[str, list[int]]:
        """The numbers of the examples in each. Without `has_categories`, all are in one that has no name."""
        members = defaultdict(list)
        for number, example in enumerate(self.all_examples):
            members[example.category].append(number)
        return members


def read_benchmarks(tasks: Sequence[IclTask]) -> list[Benchmark]:
    benchmarks, files = [], {id(task): read_examples(task) for task in tasks}
    for label, (task, shots) in by_label(tasks).items():
        benchmarks.append(benchmark := Benchmark(label, task, shots, *files[id(task)]))
        name, members = min(benchmark.categories.items(), key=lambda category: len(category[1]))
        if shots >= len(members):
            where = f"The category '{name}' of {task.dataset_uri}" if name else task.dataset_uri
            raise InputError(f"{where} has {len(members)} examples, too few for {shots} solved ones before each.")
        if task.chat and benchmark.kind in ("schema", "minimal_pairs"):
            raise InputError(f"{label} is a {benchmark.kind} task and asks no question. Score it without `chat`.")
        if task.chat and (unused := task.model_dump(include={*_DELIMITERS}, exclude_defaults=True)):
            raise InputError(f"With `chat`, the template separates the turns of {label}. Remove {', '.join(unused)}.")
        if benchmark.kind != GENERATED and (
            unused := task.model_dump(include={*_FOR_GENERATION}, exclude_defaults=True)
        ):
            raise InputError(f"{label} is a {benchmark.kind} task and generates nothing. Remove {', '.join(unused)}.")
    return benchmarks


def _cut_before_space(context: str, continuation: str) -> tuple[str, str]:
    """Move the context's trailing white space to the continuation, as tokenizers join it to the next word."""
    kept = context.rstrip()
    return kept, context[len(kept) :] + continuation
