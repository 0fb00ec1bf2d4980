"""A copy of Composer's state in host memory, which can be written while training continues. Only taking it stalls."""

import copy
import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as sharded_files
from torch import Tensor
from torch.distributed.checkpoint import CheckpointException, DefaultSavePlanner
from torch.distributed.checkpoint.state_dict import get_model_state_dict, get_optimizer_state_dict
from torch.distributed.tensor import DTensor

from composer_lm import compat
from composer_lm.distributed.wrappers import gathered, local, plain_name
from data_tools.common.errors import Failure

if TYPE_CHECKING:
    from composer import State

FULL = "state.pt"
_LEAST_FROZEN = 0.1  # of the weights; for fewer, it is not worth that a checkpoint needs a file outside its folder


@dataclass
class Snapshot:
    """Taking and writing one are collectives: all ranks must do each at the same point."""

    content: dict[str, Any]
    sharded_folder: str | None  # None for one file, which rank 0 writes

    @classmethod
    def of_state(cls, state: "State", without: Collection[str] = ()) -> "Snapshot":
        """All that Composer saves, but for the weights named in `without`."""
        attributes, optimizer = state.serialized_attributes, state.optimizers[0]
        # Composer would gather and move the weights and the optimizer's state itself, those left out too.
        state.serialized_attributes = [name for name in attributes if name not in ("model", "optimizers")]
        try:
            saved = state.state_dict()
        finally:
            state.serialized_attributes = attributes
        saved["model"] = {name: w for name, w in get_model_state_dict(state.model).items() if name not in without}
        saved["optimizers"] = {type(optimizer).__qualname__: get_optimizer_state_dict(state.model, optimizer)}
        if state.fsdp_sharded_state_dict_enabled:
            # A tuple is stored whole. A mapping would be flattened, and lose its empty parts and the type of its keys.
            saved["callbacks"] = (saved["callbacks"],)
        return cls._take(state, {"state": saved, "rng": None})  # generators are seeded anew at each step

    @classmethod
    def of_weights(cls, state: "State", names: Collection[str]) -> "Snapshot":
        weights = {name: weight for name, weight in get_model_state_dict(state.model).items() if name in names}
        return cls._take(state, {"state": {"model": weights}})

    @classmethod
    def _take(cls, state: "State", content: dict[str, Any]) -> "Snapshot":
        is_sharded, timestamp = state.fsdp_sharded_state_dict_enabled, state.timestamp
        folder = f"ep{timestamp.epoch.value}-ba{timestamp.batch.value}" if is_sharded else None
        return cls(_on_host(content, is_sharded), folder)

    @torch.no_grad()
    def are_finite(self, parameters: Collection[str]) -> bool:
        """Whether this rank's copies of the `parameters`, given by plain name, are free of NaN and infinity."""
        model = self.content["state"]["model"].items()
        weights = (local(weight) for name, weight in model if weight is not None and plain_name(name) in parameters)
        floats = (weight for weight in weights if type(weight) is Tensor and weight.is_floating_point())
        return all(math.isfinite(extreme) for weight in floats if weight.numel() for extreme in weight.aminmax())

    def write(self, folder: Path, group: Any = None) -> list[str]:
        """Write it and free its memory. Returns the names of this rank's files. `group` is the caller's own."""
        content, self.content = self.content, {}
        try:
            if self.sharded_folder:
                return [
                    f"{self.sharded_folder}/{name}"
                    for name in _write_sharded(content, folder / self.sharded_folder, group)
                ]
            content = _assembled(content, group)
            if not _is_first_rank():
                return []
            folder.mkdir(parents=True, exist_ok=True)
            with (folder / FULL).open("wb") as file:
                torch.save(content, file)
            return [FULL]
        except (OSError, RuntimeError, CheckpointException) as error:
            cause = re.search(r"\[Errno \d+\] ([^\n:]+)", f"{error}\n{error.__context__}")
            if not cause:
                raise
            raise Failure(
                f"Cannot write a checkpoint to {folder}: {cause[1]}. The older checkpoints are intact. "
                "Make room, then run the same command again."
            ) from None


def _write_sharded(content: dict[str, Any], folder: Path, group: Any) -> list[str]:
    writer, planner = compat.SplitWriter(folder), DefaultSavePlanner(dedup_save_to_lowest_rank=True)
    sharded_files.save(content, storage_writer=writer, planner=planner, process_group=group)
    return [*writer.names, *([".metadata"] if _is_first_rank() else [])]


def _is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


@torch.no_grad()
def _on_host(content: dict[str, Any], is_sharded: bool) -> dict[str, Any]:
    """Each rank copies its own shards. Only ranks that will write the other tensors copy those."""
    copies: dict[int, Any] = {}
    by_memory: dict[Any, Tensor] = {}  # tied weights stay one tensor
    for tensor in tensors_in(content):
        if isinstance(tensor, DTensor):
            is_partial = any(placement.is_partial() for placement in tensor.placements)
            copies[id(tensor)] = gathered(tensor).cpu() if is_partial else compat.shard_on_host(tensor)
        elif is_sharded or _is_first_rank():
            is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
            # A subclass that wraps other tensors, as a quantized one does, has no address of its own.
            address = (tensor.data_ptr(), tensor.stride()) if is_plain else id(tensor)
            memory = (address, tensor.device, tensor.dtype, tensor.shape)
            if memory not in by_memory:
                by_memory[memory] = tensor.to("cpu", copy=True)
            copies[id(tensor)] = by_memory[memory]
        else:
            copies[id(tensor)] = None
    return copy.deepcopy(content, copies)


@torch.no_grad()
def _assembled(content: dict[str, Any], group: Any) -> dict[str, Any]:
    """On rank 0, the content with each sharded tensor whole. The first rank that holds a shard sends it."""
    tensors = {id(tensor): tensor for tensor in tensors_in(content)}
    sharded = [tensor for tensor in tensors.values() if isinstance(tensor, DTensor)]
    by_rank = [[compat.slices_held(tensor) for tensor in sharded]]
    if sharded and dist.get_world_size() > 1:
        by_rank *= dist.get_world_size()
        dist.all_gather_object(by_rank, by_rank[0], group)
    for tensor, slices in zip(sharded, zip(*by_rank, strict=True), strict=True):
        holders = {str(held): rank for rank, held in reversed(list(enumerate(slices))) if held is not None}
        senders = sorted(holders.values())
        if not _is_first_rank():
            if dist.get_rank() in senders:
                dist.send(tensor.to_local().contiguous(), 0, group)
            continue
        tensors[id(tensor)] = whole = torch.empty(tensor.shape, dtype=tensor.dtype)
        for rank in senders:
            part = torch.empty(whole[slices[rank]].shape, dtype=tensor.dtype) if rank else tensor.to_local()
            if rank:
                dist.recv(part, rank, group)
            whole[slices[rank]] = part
    return copy.deepcopy(content, tensors)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(inner)


@torch.no_grad()
def frozen_weights(model: torch.nn.Module) -> list[str]:
    """The names of the weights that do not train, if they are worth storing apart."""
    sizes = [(p.numel(), p.requires_grad) for p in model.parameters()]
    if sum(size for size, trains in sizes if not trains) < _LEAST_FROZEN * sum(size for size, _ in sizes):
        return []
    plain = ((n, p) for n, p in model.named_parameters(remove_duplicate=False) if type(local(p).data) is Tensor)
    frozen = {plain_name(name) for name, p in plain if not p.requires_grad}  # a subclass's bits cannot be summed
    return [name for name in get_model_state_dict(model) if plain_name(name) in frozen]


@torch.no_grad()
def fingerprints(model: torch.nn.Module, names: Collection[str]) -> dict[str, int]:
    """A sum of the bits of this rank's part of each weight, to notice a frozen one that something has changed."""
    if not names:
        return {}
    weights: dict[str, Any] = get_model_state_dict(model)
    sums = []
    for name in names:
        data = local(weights[name]).flatten().view(torch.uint8)
        is_aligned = len(data) > 0 and len(data) % 8 == data.storage_offset() % 8 == 0
        sums.append((data.view(torch.int64) if is_aligned else data).sum())
    return dict(zip(names, map(int, sums), strict=True))
