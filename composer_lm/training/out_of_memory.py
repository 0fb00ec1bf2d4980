"""Running out of memory: under `auto` the step begins again with smaller microbatches, and otherwise the run ends."""

import gc
import logging
import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from composer import Callback, Logger, State
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from composer_lm import compat
from composer_lm.callbacks.reseed import Reseed
from composer_lm.data.loader import BatchLoader
from composer_lm.distributed import sharding
from composer_lm.distributed.collectives import Ranks
from composer_lm.distributed.wrappers import unwrapped
from composer_lm.models.network import blocks_of
from composer_lm.training import memory
from composer_lm.training.job import Job
from data_tools.common.errors import Failure

log = logging.getLogger(__name__)

_FEW_TOKENS = 8
_SHORTAGE = re.compile(r"out of memory|can't allocate memory|CUBLAS_STATUS_ALLOC_FAILED")


def is_out_of_memory(error: BaseException | None) -> bool:
    """Also true for an error that such a one caused, as in the compiler."""
    if error is None:
        return False
    is_shortage = isinstance(error, MemoryError | torch.OutOfMemoryError) or _SHORTAGE.search(str(error))
    return bool(is_shortage) or is_out_of_memory(error.__cause__ or error.__context__)


@contextmanager
def explaining_lack_of_memory(job: Job) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        is_gpu = isinstance(error, torch.OutOfMemoryError) or re.search("CUDA|CUBLAS", str(error), re.I) is not None
        raise Failure(
            f"The {'GPU' if is_gpu else 'host'} ran out of memory. Any checkpoints are intact. "
            f"Try, in this order: {'; '.join(memory.savings(job, is_gpu))}."
        ) from None


def may_shrink(job: Job, device: str) -> bool:
    compiling = job.recipe.compile_config
    is_fixed = device == "gpu" and compiling is not None and compiling.uses_cuda_graphs  # they allow one microbatch
    return job.recipe.device_train_microbatch_size == "auto" and device in ("cpu", "gpu") and not is_fixed


class _AnotherRankRanOut(Exception):
    pass


class ShrinkingMicrobatch(Callback):
    """Lowers an `auto` microbatch when any rank runs out of memory in a step's forward and backward passes.

    No weight has changed by then, so the step can begin again. The other ranks know nothing, and wait in their next
    collective. So the rank that ran out goes through the same passes on a few tokens, and issues the collectives that
    it still owes. After the last pass all ranks vote, and drop their gradients if any ran out.
    """

    def __init__(
        self, job: Job, ranks: Ranks, reseed: Reseed, planned: int, before_pass: Callable[[int], None]
    ) -> None:
        self.job = job
        self.ranks = ranks
        self.reseed = reseed
        self.before_pass = before_pass  # the other ranks vote there on whether to stop
        self.planned = self.size = planned
        self.planned_before: int | None = None  # by the checkpoint that the run resumes from
        self.unused: set[tuple[nn.Module, str]] | None = None  # blocks' parameters without a gradient in the first step
        self.collectives = _Collectives()
        self.passes = self.passes_left = 0
        self.can_recover = False  # from the first forward pass until the vote

    def after_load(self, state: State, logger: Logger) -> None:
        self.state = state
        if self.size < self.planned:
            log.info(
                f"This run ran out of memory earlier, so it keeps microbatches of {self.size} rows, and not "
                f"{self.planned}. To choose another size, set device_train_microbatch_size."
            )
            self._resize()
        recipe, is_resumed = self.job.recipe, state.timestamp.batch.value > 0
        # A checkpoint without a plan is of a release that split an uncompiled CPU run as this one does.
        was_split_alike = not (self.planned_before or state.device.name == "gpu" or recipe.compile_config)
        is_same = self.planned_before == self.planned or was_split_alike
        if is_resumed and not is_same and recipe.eval_subset_num_batches > 0 and not recipe.device_eval_batch_size:
            log.warning(
                "The microbatch may differ from the checkpoint's, and so may the rows that eval_subset_num_batches "
                "scores. Set device_eval_batch_size to the earlier microbatch to keep the scores comparable."
            )

    def watch(self, trainer: Any) -> None:
        self.buffer_owners = [module for module in trainer.state.model.modules() if list(module.buffers(recurse=False))]
        compat.repeat_failed_passes(trainer, self._attempt)

    @cached_property
    def sees_collectives(self) -> bool:
        """Asked at the first pass, as DDP takes only one hook, and a user's callback may have brought its own."""
        if isinstance(self.state.model, DistributedDataParallel):
            try:
                self.state.model.register_comm_hook(self.collectives, _average_bucket)
            except RuntimeError:
                log.info("DDP already has a communication hook, so the microbatch cannot shrink if memory runs out.")
                return False
        return True

    def before_train_batch(self, state: State, logger: Logger) -> None:
        self.passes = self.passes_left = math.ceil(len(state.batch["input_ids"]) / self.size)

    def before_forward(self, state: State, logger: Logger) -> None:
        self.can_recover = self.size > 1 and self.sees_collectives

    def after_backward(self, state: State, logger: Logger) -> None:
        self.passes_left -= 1
        if self.can_recover and not self.passes_left:
            self.can_recover = False
            if self.ranks.any(False)[0]:
                raise _AnotherRankRanOut

    def after_train_batch(self, state: State, logger: Logger) -> None:
        if self.unused is None and state.fsdp_enabled:
            blocks = blocks_of(state.model.network)
            trained = ((block, *each) for block in blocks for each in block.named_parameters())
            self.unused = {(block, name) for block, name, p in trained if p.requires_grad and p.grad is None}

    def _attempt(self, passes: Callable[[], Tensor]) -> Tensor | None:
        self.collectives.clear()
        buffers = [  # a forward pass may update them, as it does running means
            (module, name, buffer.clone())
            for module in self.buffer_owners
            for name, buffer in module.named_buffers(recurse=False)
        ]
        with compat.fsdp_collectives_through(self.collectives.issue) if self.state.fsdp_enabled else nullcontext():
            try:
                return passes()
            except _AnotherRankRanOut:
                has_run_out = False
            except (RuntimeError, MemoryError) as error:
                if not (self.can_recover and is_out_of_memory(error)):
                    raise
                has_run_out = True
            self._free_memory()  # only now, as the error held on to the activations
            if has_run_out and self.job.world.size > 1:
                self._catch_up()
                self.ranks.any(True)
        for module, name, buffer in buffers:
            setattr(module, name, buffer)
        larger, self.size = self.size, memory.equal_split(self.job.device_batch_shape[0], max(1, self.size * 3 // 4))
        log.warning(
            f"Step {self.state.timestamp.batch.value + 1} ran out of memory with microbatches of {larger} rows. "
            f"It begins again with {self.size}, which the rest of the run will use."
        )
        self._resize()
        if self.job.recipe.compile_config:
            torch.compiler.reset()  # or the second shape would get slower kernels, made for any shape
        self.reseed.seed_step(self.state)
        return None

    def _free_memory(self) -> None:
        state, is_gpu = self.state, self.state.device.name == "gpu"
        if is_gpu:
            torch.cuda.synchronize()  # collectives on other streams may still use the buffers
        state.outputs = state.loss = None
        compat.abandon_pass(state.model)
        state.model.zero_grad()
        gc.collect()
        if is_gpu:
            torch.cuda.empty_cache()

    def _catch_up(self) -> None:
        state, model = self.state, self.state.model
        batch = {name: rows[:1] for name, rows in state.batch.items() if isinstance(rows, Tensor)}
        batch = {name: rows[:, :_FEW_TOKENS] if rows.ndim > 1 else rows for name, rows in batch.items()}
        if "lengths" in batch:
            batch["lengths"] = batch["lengths"].clamp(max=_FEW_TOKENS)
        batch = state.device.batch_to_device(batch)
        self.collectives.rewind()
        with torch.compiler.set_stance("force_eager"), ExitStack() as hooks:
            if state.fsdp_enabled:
                for block in blocks_of(state.model.network):
                    hooks.enter_context(block.register_forward_hook(self._use_every_parameter, prepend=True))
            else:
                model.require_forward_param_sync = False  # DDP broadcast the buffers before the first pass
            for number, left in enumerate(reversed(range(self.passes))):
                self.before_pass(number)
                if state.fsdp_enabled:
                    sharding.delay_reduction(model.network, sharding.stays_gathered(self.job), is_last=not left)
                with model.no_sync() if left and not state.fsdp_enabled else nullcontext():
                    with compat.precision_context(state.precision, state.device.name):
                        loss = unwrapped(model).loss(model(batch), batch)
                    (loss["total"] if isinstance(loss, dict) else loss).backward()

    def _use_every_parameter(self, block: nn.Module, inputs: Any, output: Any) -> Any:
        """A few tokens do not reach every expert, and FSDP would then reduce fewer gradients than the other ranks."""
        unused, hidden = self.unused or (), output if isinstance(output, Tensor) else output[0]
        used = (p for name, p in block.named_parameters() if p.requires_grad and (block, name) not in unused)
        hidden = hidden + sum(p.flatten()[0] for p in used) * 0
        return hidden if isinstance(output, Tensor) else (hidden, *output[1:])

    def _resize(self) -> None:
        self.state.device_train_microbatch_size = self.size
        for evaluator in () if self.job.recipe.device_eval_batch_size else self.state.evaluators:
            if isinstance(loader := evaluator.dataloader.dataloader, BatchLoader):
                loader.shrink_batches(self.size * self.job.data_parallel.size)

    def state_dict(self) -> dict[str, int]:
        return {"planned": self.planned, "size": self.size}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """A resumed run keeps the lower size, and so its rounding, unless the plan has changed."""
        self.planned_before = state["planned"]
        if self.planned_before == self.planned:
            self.size = state["size"]


class _Collectives:
    """Records the collectives of one step. After `rewind`, the ones that were issued already are not issued again."""

    def __init__(self) -> None:
        self.results: list[Any] = []
        self.position = 0

    def issue(self, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.position == len(self.results):
            self.results.append(collective(*args, **kwargs))
        self.position += 1
        return self.results[self.position - 1]

    def rewind(self) -> None:
        self.position = 0

    def clear(self) -> None:
        self.results, self.position = [], 0


def _average_bucket(collectives: _Collectives, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Bit-identical to DDP's own all-reduce, which cannot be counted or skipped."""

    def average() -> torch.futures.Future[Tensor]:
        gradients = bucket.buffer().mul_(1 / dist.get_world_size())
        return dist.all_reduce(gradients, async_op=True).get_future().then(lambda done: done.value()[0])

    return collectives.issue(average)
