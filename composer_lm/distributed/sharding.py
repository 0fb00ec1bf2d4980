"""How a job's model is spread over its ranks, and when they exchange gradients."""

import math
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

from composer import Algorithm, Callback, Event, Logger, State
from composer.devices import Device
from composer.utils import FSDP2Config, get_device
from torch.distributed import group
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule

from composer_lm import compat
from composer_lm.distributed.collectives import Ranks
from composer_lm.distributed.world import Layout
from composer_lm.recipe.schema import Fsdp


def settings(job: Layout) -> Fsdp | None:
    """The recipe's `fsdp_config`, if FSDP is in use. One process needs it only to offload."""
    fsdp = job.recipe.fsdp_config
    is_used = fsdp and fsdp.sharding_strategy != "NO_SHARD" and (job.data_parallel.size > 1 or fsdp.cpu_offload)
    return fsdp if is_used else None


def shard_degree(job: Layout) -> int:
    fsdp = settings(job)
    if fsdp and fsdp.sharding_strategy == "HYBRID_SHARD":
        return fsdp.data_parallel_shard_degree or job.world.local_size
    return job.data_parallel.size if fsdp else 1


def stays_gathered(job: Layout) -> bool:
    """Whether each rank keeps whole weights and gradients from a step's first microbatch to its last."""
    fsdp = settings(job)
    return fsdp is not None and fsdp.sharding_strategy == "SHARD_GRAD_OP" and not fsdp.cpu_offload


def composer_device(job: Layout, device: str) -> Device:
    """Offloaded tensors are clipped and saved in the host's memory, where NCCL cannot reach them, so gloo is added."""
    chosen, fsdp = get_device(device), settings(job)
    if device == "gpu" and fsdp and fsdp.cpu_offload:
        chosen.dist_backend = "cuda:nccl,cpu:gloo"
    return chosen


def parallelism(job: Layout) -> dict[str, Any] | None:
    """Composer's `parallelism_config`. Under the key 'fsdp2' it would be ignored, and we would silently get DDP."""
    fsdp = settings(job)
    if fsdp is None:
        return None
    config = FSDP2Config(
        reshard_after_forward=fsdp.sharding_strategy != "SHARD_GRAD_OP",
        state_dict_type=fsdp.state_dict_type,
        # Composer takes pure bf16 for fp32, and would cast the weights up. FULL casts nothing.
        mixed_precision="FULL" if job.recipe.precision == "bf16" else fsdp.mixed_precision,
    )
    return {"fsdp": config}


def offloading(job: Layout, device: str) -> AbstractContextManager[Any]:
    """The context in which Composer is to shard the model."""
    fsdp = settings(job)
    if fsdp and fsdp.cpu_offload:
        return compat.fully_shard_with(offload_policy=CPUOffloadPolicy(pin_memory=device == "gpu"))
    return nullcontext()


def callbacks(job: Layout) -> list[Callback]:
    return [HybridMesh(job), LateReduction(stays_gathered(job))] if settings(job) else []


class HybridMesh(Callback):
    """Composer replaces the mesh in its FSDP2 config with a flat one. So ours goes in after that, just before use."""

    def __init__(self, job: Layout) -> None:
        self.shape = (job.data_parallel.size // shard_degree(job), shard_degree(job))

    def init(self, state: State, logger: Logger) -> None:
        if self.shape[0] > 1:
            state.fsdp_config.device_mesh = _mesh(group.WORLD, state.fsdp_config.device_mesh.device_type, self.shape)


@cache  # each new mesh would bring process groups that last as long as the process
def _mesh(ranks: Any, kind: str, shape: tuple[int, int]) -> Any:
    return init_device_mesh(kind, shape, mesh_dim_names=("replicate", "shard"))


class LateReduction(Callback):
    """Leaves to a step's last microbatch whatever exchange can wait. Composer does that for DDP alone.

    The sum over replicas can always wait. That over shards can only if there is room for whole gradients.
    """

    def __init__(self, stays_gathered: bool) -> None:
        self.stays_gathered = stays_gathered
        self.to_come = 0

    def before_train_batch(self, state: State, logger: Logger) -> None:
        self.to_come = math.ceil(len(state.batch["input_ids"]) / state.device_train_microbatch_size)

    def before_forward(self, state: State, logger: Logger) -> None:
        self.to_come -= 1
        delay_reduction(state.model.network, self.stays_gathered, is_last=self.to_come == 0)


def delay_reduction(network: FSDPModule, stays_gathered: bool, is_last: bool) -> None:
    """Set what the coming microbatch exchanges."""
    if stays_gathered:
        network.set_requires_gradient_sync(is_last)
        network.set_reshard_after_backward(is_last)
    else:
        network.set_requires_all_reduce(is_last)


class UnusedParameters(Callback):
    """Under FSDP, a parameter that this rank has not used, such as an expert, gets a gradient of zeros to exchange.

    If no rank has used it, it is then left without one, as it would be on one rank, and the optimizer passes it over.
    """

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.used: set[Any] = set()

    def watch(self, model: Any) -> None:
        compat.fsdp_reduces_unused_parameters(model, self.used.add)

    def before_train_batch(self, state: State, logger: Logger) -> None:
        self.used.clear()

    def after_train_batch(self, state: State, logger: Logger) -> None:
        trained = [parameter for parameter in state.model.parameters() if parameter.requires_grad]
        for parameter, is_used in zip(trained, self.ranks.any(*(p in self.used for p in trained)), strict=True):
            if not is_used:
                parameter.grad = None


class FixedBuckets(Algorithm):
    """DDP regroups its gradients after its first step, unless it is looking for unused parameters.

    On three ranks or more that changes the order of the sums, so the first step after a resume would round otherwise.
    """

    find_unused_parameters = True

    def match(self, event: Event, state: State) -> bool:
        return False

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        raise AssertionError("matches no event")
