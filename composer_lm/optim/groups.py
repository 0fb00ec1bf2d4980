"""Which parameters share a learning rate and a weight decay, and which optimizer has them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from torch import nn
from torch.optim import Optimizer

from composer_lm.distributed.wrappers import plain_name
from composer_lm.models.network import weights_in
from composer_lm.optim.optimizers import Groups
from composer_lm.recipe.schema import ParamGroup


def parameter_groups(model: nn.Module, chosen: Sequence[ParamGroup] = (), decay_embeddings: bool = True) -> Groups:
    """A parameter joins the first of `chosen` that matches its name. Those that match none come first.

    Biases and the weights of norms, found by their module's type, are spared from decay unless their group sets one.
    """
    spared = {
        parameter
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if name == "bias"
        or any(kind.__name__.endswith("Norm") for kind in type(module).__mro__)
        or (isinstance(module, nn.Embedding) and not decay_embeddings)
    }
    trained = {plain_name(name): p for name, p in model.named_parameters() if p.requires_grad}
    members = defaultdict(list)
    for name, parameter in trained.items():
        number = next((n for n, group in enumerate(chosen, 1) if re.search(group.param_str_match, name)), 0)
        members[number, parameter in spared].append(parameter)
    for number, group in enumerate(chosen, 1):
        if not members.keys() & {(number, False), (number, True)}:
            examples = ", ".join(dict.fromkeys(re.sub(r"\.\d+\.", ".0.", name) for name in trained))
            raise ValueError(f"'{group.param_str_match}' is left with no parameter. Match names such as: {examples}.")
    settings = [{}, *(group.model_dump(exclude={"param_str_match"}, exclude_defaults=True) for group in chosen)]
    return [
        {"params": parameters, **({"weight_decay": 0.0} if is_spared else {}), **settings[number]}
        for (number, is_spared), parameters in sorted(members.items())
    ]


def describe_parameters(model: nn.Module, optimizer: Optimizer, name: str) -> list[str]:
    """A line for each update rule, with the parameters that it has, and one for those that are frozen."""
    rules = {True: "Muon", False: "AdamW", None: name}
    rule_of = {p: rules[group.get("is_muon")] for group in optimizer.param_groups for p in group["params"]}
    sizes: dict[str, Counter[str]] = defaultdict(Counter)
    for full_name, parameter in model.named_parameters():
        pattern = re.sub(r"^(model\.)+|(\.default)?\.weight$", "", re.sub(r"\.\d+(?=\.)", ".*", plain_name(full_name)))
        sizes[rule_of.get(parameter, "")][pattern] += weights_in(full_name, parameter)
    frozen = sizes.pop("", Counter()).total()
    if len(sizes) == 1 and not frozen:
        return [f"{rule} trains all {found.total():,} parameters." for rule, found in sizes.items()]
    lines = [f"{rule} trains {found.total():,} parameters: {_abridged(found)}" for rule, found in sizes.items()]
    return [*lines, f"{frozen:,} parameters are frozen."] if frozen else lines


def _abridged(names: Iterable[str]) -> str:
    """As in `blocks.*.mlp.{up,out}`."""
    siblings = defaultdict(list)
    for name in names:
        parent, dot, last = name.rpartition(".")
        siblings[parent + dot].append(last)
    return ", ".join(
        f"{parent}{{{','.join(ends)}}}" if parent and len(ends) > 1 else parent + ", ".join(ends)
        for parent, ends in siblings.items()
    )
