"""The devices that torch can use here, and the one that a job gets."""

import re

import torch

from composer_lm.distributed.world import World
from composer_lm.recipe.schema import Recipe
from data_tools.common.errors import InputError


def choose_device(recipe: Recipe, world_size: int = 1) -> str:
    device, place = recipe.device, recipe.place("device")
    if device == "auto":
        fastest = fastest_device()
        return "gpu" if fastest == "cuda" else fastest if world_size == 1 else "cpu"
    if device == "gpu":
        if not torch.cuda.is_available():
            raise place.error("torch finds no GPU on this machine. Set device=auto.")
        check_torch_supports_gpu()
    if device == "mps" and (world_size > 1 or not torch.backends.mps.is_available()):
        raise place.error("MPS takes one process on an Apple processor. Set device=auto.")
    if device not in ("cpu", "gpu", "mps"):
        from composer.utils import get_device  # only here, as `generate` and `predict` do without Composer

        try:
            get_device(device)
        except ImportError as error:
            raise place.error(f"{str(error).rstrip('.')}. Install that, or set device=auto.") from None
    return device


def torch_device(device: str) -> str:
    """torch's name for one of Composer's devices."""
    return {"gpu": "cuda", "tpu": "xla", "neuron": "xla"}.get(device, device)


def check_gpu_for_each_rank(world: World) -> None:
    """A rank takes the GPU with its own number on the node."""
    if (gpus := torch.cuda.device_count()) < world.local_size:
        raise InputError(
            f"This node has {world.local_size} ranks, and they see only {gpus} GPU{'s' * (gpus > 1)}. Start one rank "
            f"for each, as with `composer -n {gpus}`, or set device=cpu. If there are more GPUs, let every rank see "
            "them all: check CUDA_VISIBLE_DEVICES, and under SLURM use --gpus-per-node."
        )


def gpu_bytes() -> int:
    return torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory


def fastest_device() -> str:
    if torch.cuda.is_available():
        check_torch_supports_gpu()
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def check_torch_supports_gpu() -> None:
    """torch only warns of a GPU for which it has no kernels, and then fails in the first one."""
    built = [re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", name) for name in torch.cuda.get_arch_list()]
    targets = [(match[1], (int(match[2]), int(match[3]))) for match in built if match]  # none for AMD's GPUs
    capability = torch.cuda.get_device_capability()
    # Machine code runs on the later GPUs of its generation, and PTX on any later one.
    if not targets or any(of <= capability and (kind == "compute" or of[0] == capability[0]) for kind, of in targets):
        return
    age = "new" if capability > max(of for _, of in targets) else "old"
    fix = (
        "Install the newest torch from the composer-lm folder, with: uv pip install --upgrade --overrides latest.txt ."
        if age == "new"
        else "Install a build of torch for an older CUDA, or hide the GPU with CUDA_VISIBLE_DEVICES= to use the CPU."
    )
    raise InputError(
        f"The {torch.cuda.get_device_name()} (sm_{capability[0]}{capability[1]}) is too {age} "
        f"for torch {torch.__version__}, which has no kernels for it. {fix}"
    )
