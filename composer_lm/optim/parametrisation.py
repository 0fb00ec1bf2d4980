"""The optimizer's side of scaling to a model's width and depth, after muP (Yang et al. 2022) and CompleteP."""

from collections import defaultdict

from torch.optim import Optimizer

from composer_lm.models.network import Role, SizeRatios, Trainable, blocks_of
from composer_lm.optim.optimizers import Groups

# Each normalises its update, and multiplies its weight decay by the learning rate.
SCALABLE = ("adamw", "anyprecision_adamw", "lion", "muon", "paged_adamw")


def split_by_part(groups: Groups, network: Trainable) -> Groups:
    """The groups, with the blocks' matrices, their vectors and all outside them apart."""
    roles = network.parameter_roles()
    in_blocks = {parameter for block in blocks_of(network) for parameter in block.parameters()}
    split = []
    for group in groups:
        members = defaultdict(list)
        for parameter in group["params"]:
            part = "vectors" if roles[parameter] == Role.VECTOR else "matrices"
            members[part if parameter in in_blocks else "outside"].append(parameter)
        split += [group | {"params": parameters, "part": part} for part, parameters in members.items()]
    return split


def scale_settings(optimizer: Optimizer, ratios: SizeRatios) -> None:
    for group in optimizer.param_groups:
        if "eps" in group:  # it must shrink as the gradients do
            group["eps"] /= ratios.width * (1 if group["part"] == "outside" else ratios.depth)
        if group["part"] != "matrices":
            continue
        if group.get("is_muon"):  # an orthogonal update has the same effect at any width
            group["weight_decay"] /= ratios.width
        else:
            group["lr"] /= ratios.width
            group["weight_decay"] *= ratios.width
