"""Loaded through `code_paths` under the stub: it makes up for kernels that do nothing, and counts each step's work."""

import atexit
import ctypes
import json
import os
from collections import Counter
from pathlib import Path

import torch
import torch._inductor.config
import torch.distributed as dist
import torchmetrics.metric
from composer import Callback
from torch._dynamo.utils import counters
from torch._inductor.fx_passes.joint_graph import UniformValueConstantFolder
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from composer_lm import registry
from composer_lm.distributed.collectives import Ranks
from composer_lm.tasks.metrics import Ratio

# In the order of the first enum in stub.c.
COUNTS = [
    *("kernels", "syncs", "matmul_flops"),
    *("all_gathers", "all_gather_bytes", "reduce_scatters", "reduce_scatter_bytes", "all_reduces", "all_reduce_bytes"),
    *("broadcasts", "broadcast_bytes", "sent_bytes", "received_bytes", "allocations"),
]
_stub_counts = (ctypes.c_longlong * len(COUNTS)).in_dll(ctypes.CDLL("libcuda.so.1"), "stub_counts")
_steps = []


def supply_the_values_that_steer_the_host():
    add, every, some = torch.Tensor.__iadd__, torch.Tensor.all, torch.Tensor.any

    def answering(method, answer):
        return lambda self, *args, **kwargs: (
            torch.tensor(answer).cuda() if self.is_cuda and not (args or kwargs) else method(self, *args, **kwargs)
        )

    def add_to_flags_on_the_host(self, other):  # Composer marks the end of the data so
        return self.copy_(self.cpu() + other) if self.is_cuda and self.dtype == torch.uint8 else add(self, other)

    def gather_alike(tensor, group=None):  # torchmetrics would pad to a size that a kernel computes
        parts = [torch.zeros_like(tensor) for _ in range(dist.get_world_size(group))]
        dist.all_gather(parts, tensor, group)
        return parts

    torchmetrics.metric.gather_all_tensors = gather_alike
    torch.Tensor.__iadd__ = add_to_flags_on_the_host
    torch.Tensor.all, torch.Tensor.any = answering(every, True), answering(some, False)  # all finite, and no NaN
    Ratio.compute = lambda self: torch.ones((), dtype=torch.float64).to(self.sums.device)


def be_the_only_real_rank():
    """NCCL's stand-in plays the others. gloo is real, and would wait for them."""
    join = dist.init_process_group

    def without_a_group(self, world, timeout):
        self.world, self.group = world, None

    size = int(os.environ["WORLD_SIZE"])
    dist.init_process_group = lambda backend, **_: join(backend, store=dist.HashStore(), rank=0, world_size=size)
    Ranks.__init__ = without_a_group


class _OnTheHost(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        def is_on_gpu(value):
            return getattr(getattr(value, "device", value), "type", None) == "cuda"

        def to_host(value):
            return value if not is_on_gpu(value) else value.cpu() if torch.is_tensor(value) else torch.device("cpu")

        if func.is_view or not any(map(is_on_gpu, tree_leaves((args, kwargs)))):
            return func(*args, **kwargs or {})
        args, kwargs = tree_map(to_host, (args, kwargs or {}))
        return tree_map(lambda value: value.cuda() if torch.is_tensor(value) else value, func(*args, **kwargs))


def keep_inductor_from_running_kernels():
    """It folds constants by running kernels of one element, and would bake in garbage. It also times kernels."""
    deduce = UniformValueConstantFolder._deduce_value

    def deduce_on_the_host(self, node):
        with _OnTheHost():
            return deduce(self, node)

    UniformValueConstantFolder._deduce_value = deduce_on_the_host
    torch._inductor.config.triton.autotune_pointwise = False
    torch._inductor.config.shape_padding = False


class Rehearsal(Callback):
    """A step lasts from the loading of its batch to the next one's, without any evaluation but for its peak."""

    def __init__(self):
        self.step, self.part = None, Counter()
        self.all_to_alls = 0
        self.before = self.now()
        exchange = dist.all_to_all_single

        def counted(*args, **kwargs):
            self.all_to_alls += 1
            return exchange(*args, **kwargs)

        dist.all_to_all_single = counted

    def now(self):
        return dict(zip(COUNTS, _stub_counts, strict=True)) | {"all_to_alls": self.all_to_alls}

    def count_towards(self, part):
        """What has happened since the last call goes to the part that was named then."""
        now = self.now()
        self.part.update({name: now[name] - self.before[name] for name in now})
        self.part, self.before = part, now

    def before_dataloader(self, state, logger):
        self.fit_end(state, logger)
        self.step = {"passes": Counter(), "optimizer": Counter()}
        self.count_towards(self.step["passes"])
        if torch.cuda.is_initialized():
            torch.cuda.reset_peak_memory_stats()

    def before_train_batch(self, state, logger):
        self.step["microbatches"] = []

    def before_forward(self, state, logger):
        self.step["microbatches"].append(len(state.batch["input_ids"]))

    def after_train_batch(self, state, logger):
        self.count_towards(self.step["optimizer"])  # with the logging that follows

    def eval_start(self, state, logger):
        self.count_towards(Counter())

    def fit_end(self, state, logger):
        self.count_towards(Counter())
        if self.step and "microbatches" in self.step:
            self.step["graphs"] = counters["stats"]["unique_graphs"]
            self.step["peak_bytes"] = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0
            _steps.append(self.step)


@atexit.register
def write_counts():
    uses_gpu = torch.cuda.is_initialized() or _stub_counts[COUNTS.index("allocations")] > 0
    Path(os.environ["REHEARSAL_COUNTS"]).write_text(json.dumps({"steps": _steps, "uses_gpu": uses_gpu}))


supply_the_values_that_steer_the_host()
keep_inductor_from_running_kernels()
torch.backends.cuda.enable_cudnn_sdp(False)  # later versions of torch prefer it, and the stub has no cuDNN
if "WORLD_SIZE" in os.environ:
    be_the_only_real_rank()
registry.callbacks.register("rehearsal")(Rehearsal)
