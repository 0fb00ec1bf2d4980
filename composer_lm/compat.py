"""Every use of a library's private API, each with its reason, and each with a test that fails without it."""

import io
import pickle
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch.distributed.checkpoint import (
    DefaultLoadPlanner,
    FileSystemReader,
    FileSystemWriter,
    Metadata,
    ReadItem,
    SavePlan,
)
from torch.distributed.checkpoint._nested_dict import unflatten_state_dict
from torch.distributed.checkpoint.planner import WriteItemType
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader


def leave_wandb_run(run: Any) -> None:
    """Finish this process's part of a run, and leave its state alone. W&B's public setting for that is read at init."""
    from wandb.proto.wandb_internal_pb2 import RunExitRecord

    with patch.object(run._interface, "_make_exit", lambda _: RunExitRecord(not_complete=True)):
        run.finish()


def fix_fsdp_on_cpu(model: torch.nn.Module) -> None:
    """FSDP2 asks gloo for an average. Its reduce-scatter silently gives the sum instead, and its all-reduce refuses.

    Hybrid sharding also asserts that a stream gave it an event, and a CPU's stream gives none.
    """
    if hasattr(FSDPModule, "set_force_sum_reduction_for_comms"):  # from torch 2.8
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.set_force_sum_reduction_for_comms(True)  # type: ignore[operator]
        return

    torch.cpu.Stream.record_event = lambda self: torch.cpu.Event()  # type: ignore[assignment, method-assign, return-value]

    def sum_then_divide(shards: Any, replicas: Any, *_: Any) -> tuple[float, float]:
        return 1.0, shards.size() * (replicas.size() if replicas else 1)

    _fsdp_collectives._get_gradient_divide_factors = sum_then_divide  # type: ignore[assignment]


def fully_shard_with(**options: Any) -> AbstractContextManager[Any]:
    """Composer's FSDP2 config passes on only some of `fully_shard`'s options, and the offload policy is not one."""
    return patch("composer.distributed.fsdp2.fully_shard", partial(fully_shard, **options))


def meta_init_by(fill: Callable[[Any], None]) -> AbstractContextManager[Any]:
    """Composer fills a sharded meta model on CUDA alone, and by each layer's default instead of the model's scheme."""
    return patch("composer.distributed.prepare_distributed.meta_init", fill)


class WholeDraws(TorchDispatchMode):
    """Fills a sharded tensor at random by drawing all of it, in fp32, and keeping this rank's part.

    So the weights do not depend on the number of ranks. On a CPU, torch would give every shard the same numbers.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_draw = torch.Tag.nondeterministic_seeded in func.tags and func._schema.is_mutable
        if not (is_draw and isinstance(args[0], DTensor)):
            return func(*args, **kwargs or {})
        sharded, *rest = args
        whole = func(torch.empty(sharded.shape, device=sharded.device), *rest, **kwargs or {})
        part = distribute_tensor(whole, sharded.device_mesh, sharded.placements, src_data_rank=None)
        sharded._local_tensor.copy_(part.to_local())
        return sharded


@contextmanager
def training_on_cpu() -> Iterator[None]:
    """Hide any GPU, and let Composer train under bf16 autocast.

    Composer and torch ask whether there is a GPU, and not which device was chosen: to shard, to log and to save.
    Composer also refuses all but fp32 on a CPU, and has no autocast for it.
    """
    with (
        _hiding_gpus() if torch.cuda.is_available() else nullcontext(),
        patch("composer.trainer.trainer._validate_precision", lambda *_: None),
        patch("composer.distributed.prepare_distributed._validate_precision", lambda *_: None),
        patch("composer.trainer.trainer.get_precision_context", lambda p, *_, **__: precision_context(p, "cpu")),
    ):
        yield


@contextmanager
def _hiding_gpus() -> Iterator[None]:
    from torch.utils._triton import has_triton

    try:
        with patch("torch._C._cuda_getDeviceCount", lambda: 0):
            yield
    finally:
        has_triton.cache_clear()  # or a later run in this process could not compile for the GPU


def precision_context(precision: Any, device: str) -> AbstractContextManager[Any]:
    """Composer's context for a forward pass, which does nothing on a CPU."""
    from composer.core import Precision, get_precision_context

    if device == "cpu" and precision == Precision.AMP_BF16:
        return torch.autocast("cpu", torch.bfloat16)
    return get_precision_context(precision)


def step_without_closure(trainer: Any) -> None:
    """Composer's closure reads the loss, so the GPU would stand idle while the optimizer's kernels are launched."""
    trainer._use_closures = lambda: False


def repeat_failed_passes(trainer: Any, attempt: Callable[[Callable[[], Any]], Any]) -> None:
    """Have `attempt` run each step's forward and backward passes. If it gives None, split the batch and try again.

    Composer's own retry with a smaller microbatch refuses a CPU and FSDP2.
    """
    passes, state = trainer._train_microbatches, trainer.state

    def repeating(microbatches: Any, losses: dict[str, torch.Tensor], **options: Any) -> Any:
        batch = state.batch
        while (total := attempt(partial(passes, microbatches, losses, **options))) is None:
            for loss in losses.values():
                loss.zero_()
            state.batch = batch
            microbatches = trainer._train_data_spec.split_batch(batch, state.device_train_microbatch_size)
        return total

    trainer._train_microbatches = repeating


def read_losses_before_the_optimizer(trainer: Any, read: Callable[[dict[str, torch.Tensor]], dict[str, float]]) -> None:
    """Have `read` turn this rank's losses into the means over all ranks, in Composer's place and before the update.

    Composer shows the losses to no callback until the weights have changed.
    """
    passes, step = trainer._train_microbatches, trainer._train_batch

    def reading(microbatches: Any, losses: dict[str, torch.Tensor], **options: Any) -> Any:
        total = passes(microbatches, losses, **options)
        trainer.state.total_loss_dict = read(losses)
        trainer.logger.log_metrics(trainer.state.total_loss_dict)
        return total

    def without_losses(use_grad_scaling: bool) -> None:
        step(use_grad_scaling)

    trainer._train_microbatches, trainer._train_batch = reading, without_losses


def fsdp_collectives_through(issue: Callable[..., Any]) -> AbstractContextManager[Any]:
    """FSDP has no hook on its collectives. In this context, each becomes `issue(collective, *args, **kwargs)`."""

    class Distributed:
        def __getattr__(self, name: str) -> Any:
            found = getattr(torch.distributed, name)
            return partial(issue, found) if name.startswith(("all_", "reduce_scatter")) else found

    return patch.object(_fsdp_collectives, "dist", Distributed())


def fsdp_reduces_unused_parameters(model: torch.nn.Module, on_use: Callable[[torch.nn.Parameter], object]) -> None:
    """FSDP2 reduces only the parameters that have a gradient on this rank, so ranks that use different experts abort,
    or mix up their gradients. Give the others zeros, and call `on_use` with each sharded parameter that has a real one.
    """

    def filling(group: Any, post_backward: Callable[..., None], *unused: Any) -> None:
        if group.reduce_grads and group._training_state.name != "POST_BACKWARD":
            for each in (each for each in group.fsdp_params if hasattr(each, "_unsharded_param")):
                whole = each._unsharded_param
                if whole.grad is not None or getattr(each, "unsharded_accumulated_grad", None) is not None:
                    on_use(each.sharded_param)
                elif whole.requires_grad:
                    dtype = getattr(whole, "grad_dtype", None) or whole.dtype  # later versions let the two differ
                    whole.grad = torch.zeros(whole.shape, dtype=dtype, device=whole.device)
        post_backward(*unused)

    for module in (module for module in model.modules() if isinstance(module, FSDPModule)):
        for group in _parameter_groups(module._get_fsdp_state()):
            group.post_backward = partial(filling, group, group.post_backward)


def _parameter_groups(state: Any) -> list[Any]:
    return getattr(state, "_fsdp_param_groups", None) or list(filter(None, [state._fsdp_param_group]))


def abandon_pass(model: torch.nn.Module) -> None:
    """DDP and FSDP cannot start a pass after one that an error broke off. This puts them back to the step's start."""
    if isinstance(model, DistributedDataParallel):
        model.reducer._reset_state()
    for module in (module for module in model.modules() if isinstance(module, FSDPModule)):
        state: Any = module._get_fsdp_state()
        if hasattr(module, "reset_iter_state"):  # the newest versions do it themselves, from the root
            if state._is_root:
                module.reset_iter_state()  # type: ignore[operator]
            continue
        idle, passes, streams = type(state._training_state).IDLE, state._state_ctx, state._comm_ctx
        state._training_state, passes.iter_forward_root, passes.post_backward_final_callback_queued = idle, None, False
        streams.post_forward_order = []
        for buffers in ("all_gather_state", "reduce_scatter_state"):
            setattr(streams, buffers, None)
        if hasattr(streams, "reduce_scatter_states"):  # later versions keep several
            streams.reduce_scatter_states.clear()
        for group in _parameter_groups(state):
            group._training_state, group._post_forward_indices = idle, []
            group._all_gather_result = group._partial_reduce_output = group._all_reduce_state = None
            for parameter in group.fsdp_params:
                parameter.unsharded_accumulated_grad = None
                if hasattr(parameter, "_unsharded_param"):
                    parameter._unsharded_param.grad = None
            group.reshard()


def shard_on_host(tensor: DTensor) -> DTensor:
    """A copy in host memory. `to` goes through DTensor's dispatch, which can take as long as the copy itself."""
    return DTensor(tensor._local_tensor.detach().to("cpu", copy=True), tensor._spec, requires_grad=False)


def slices_held(tensor: DTensor) -> tuple[slice, ...] | None:
    """Where this rank's shard lies in the whole tensor; None if it is empty. torch tells only its checkpoint code."""
    (chunk,) = tensor.__create_chunk_list__()
    slices = tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))
    return slices if all(chunk.sizes) else None


def changes_to(tensor: torch.Tensor) -> int:
    """How often a tensor has been changed in place, other than through `.data`. Only autograd is meant to ask."""
    return tensor._version


def saved_buffers(model: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, str]]:
    """The buffers that a checkpoint holds, by module and name. The public way to tell builds a whole state dict."""
    for module in model.modules():
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set:
                yield module, name


def one_graph_for(*tensors: torch.Tensor) -> AbstractContextManager[Any]:
    """The context for calling a compiled function from inside an operator, so that it is compiled only once.

    The tensors' first dimension may have any size; the public `dynamic=True` would make all dimensions dynamic.
    And later versions of torch run an operator's first call with other dispatch keys than the rest.
    """
    for tensor in tensors:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return torch._C._AutoDispatchBelowADInplaceOrView()  # type: ignore[return-value]


def is_compile_failure(error: Exception) -> bool:
    """Whether torch.compile raised this. torch exports no class for its errors."""
    from torch._dynamo.exc import TorchDynamoException

    return isinstance(error, TorchDynamoException)


def stop_workers(loader: DataLoader) -> None:
    """End a loader's workers, which would outlive a run that was started from Python. torch has no public way."""
    if loader._iterator is not None:
        loader._iterator._shutdown_workers()  # type: ignore[attr-defined]
        loader._iterator = None


def can_run_after_fork() -> bool:
    """In a forked process: false if its parent had started CUDA, or on macOS, whose own libraries forbid it."""
    return sys.platform == "linux" and not torch.cuda._is_in_bad_fork()


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`F.linear` without autograd. torch's public routes to oneDNN copy every operand into a layout of its own."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def no_init_weights() -> AbstractContextManager[Any]:
    """transformers offers no public way to skip drawing weights that are about to be replaced."""
    from transformers import modeling_utils

    return getattr(modeling_utils, "init", modeling_utils).no_init_weights()  # it moved in version 5


def class_for(auto_class: Any, config: Any) -> Any:
    """The class that one of transformers' Auto classes would build, if it has one. It offers no public way to ask."""
    return auto_class._model_mapping.get(type(config), None)


def attention_of(model: Any) -> str:
    """transformers has no public way to ask which attention a model has settled on."""
    return model.config.get_text_config()._attn_implementation


def set_attention(model: Any, name: str) -> None:
    """transformers' public setter came after version 4.53, and it warns about any model that it has not inspected."""
    model.config.get_text_config()._attn_implementation = name


def skip_slow_cpu_probe() -> None:
    """Composer asks py-cpuinfo for the processor's name, which takes over a second, most of it asleep."""
    from composer.utils import collect_env

    collect_env.get_cpu_model = platform.machine


@cache
def remember_composers_commit() -> None:
    """Composer lists its package's files for each checkpoint's metadata, which adds a tenth to the stall of a save."""
    from composer.utils import collect_env

    collect_env.get_composer_commit_hash = cache(collect_env.get_composer_commit_hash)


def without_integrations(state: Any) -> None:
    """Before a save, Composer imports peft and transformers' models, to ask if ours is its own `HuggingFaceModel`."""
    state._get_integrations_state_dict = dict


def evaluate_step(trainer: Any) -> None:
    """Do the evaluation that ends a step, with its events. `Trainer.eval` sends others, which callbacks ignore."""
    from composer import Event

    trainer._run_evaluators(Event.BATCH_END)
    trainer.engine.run_event(Event.BATCH_CHECKPOINT)


def unflatten(flat: dict[str, Any], metadata: Metadata) -> dict[str, Any]:
    """A sharded checkpoint's entries, nested again. torch offers this only in a private module."""
    return unflatten_state_dict(flat, metadata.planner_data)


@contextmanager
def streaming_without_shared_memory() -> Iterator[None]:
    """Give a StreamingDataset that is built here ordinary memory in place of named shared memory.

    Its names are machine-wide: two runs race for them, and those that a killed run leaks can block the next start.
    `Shards` uses neither the barrier nor the cache accounts that live there.
    """

    def private_memory(name: str, size: int) -> SimpleNamespace:
        return SimpleNamespace(buf=bytearray(size))

    with (
        patch("streaming.base.shared.array.SharedMemory", private_memory),
        patch("streaming.base.dataset.get_shm_prefix", lambda *_: (0, None)),
    ):
        yield


def streaming_with_spanner(spanner: Callable[[Any], Any]) -> AbstractContextManager[Any]:
    """StreamingDataset finds a row's shard through a table that takes 8 bytes a row to build."""
    return patch("streaming.base.dataset.Spanner", spanner)


class SplitWriter(FileSystemWriter):
    """Writes what is not sharded to a file of its own, so that a node can read that without another node's shards.

    torch puts it among rank 0's shards, and names the files by a private prefix.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, per_thread_copy_ahead=0)  # or a thread that is not the main one would open GPU 0
        self.names: list[str] = []  # of the files that this rank has written

    def write_data(self, plan: SavePlan, planner: Any) -> torch.futures.Future[list[Any]]:
        results: list[Any] = []
        for is_shard, suffix in ((True, ""), (False, "whole_")):
            if items := [item for item in plan.items if (item.type == WriteItemType.SHARD) == is_shard]:
                prefix = replace(plan.storage_data, prefix=plan.storage_data.prefix + suffix)
                results += super().write_data(replace(plan, items=items, storage_data=prefix), planner).wait()
        self.names = sorted({result.storage_data.relative_path for result in results})
        future: torch.futures.Future[list[Any]] = torch.futures.Future()
        future.set_result(results)
        return future


class SafeReader(FileSystemReader):
    """torch's reader of sharded checkpoints passes `.metadata` to plain `pickle.load`, which runs code."""

    def read_metadata(self, *_: Any, **__: Any) -> Metadata:
        with Path(self.path, ".metadata").open("rb") as file:
            return _MetadataUnpickler(file).load()


_METADATA_GLOBALS = {
    "torch": "Size",
    "torch.serialization": "_get_layout",
    "pathlib": "PosixPath",
    "pathlib._local": "PosixPath",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.checkpoint.metadata": "BytesStorageMetadata ChunkStorageMetadata Metadata MetadataIndex "
    "StorageMeta TensorProperties TensorStorageMetadata _MEM_FORMAT_ENCODING",
}


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or name in _METADATA_GLOBALS.get(module, "").split():
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"Unsupported global: GLOBAL {module}.{name}")


class SafePlanner(DefaultLoadPlanner):
    """torch's planner loads every value that is not a tensor with `weights_only=False`. This one takes a flat dict."""

    def __init__(self) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        self.original_state_dict[read_item.dest_index.fqn] = torch.load(value, map_location="cpu", weights_only=True)
