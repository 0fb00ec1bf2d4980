"""Tokens per second, the share of the hardware's peak that they take, the time left, and memory."""

import logging
import re
import resource
import sys
import time
from collections import deque

import torch
from composer import Callback, Logger, State

from composer_lm.distributed.precision import Precision
from composer_lm.models.ops.matmul import has_native_bf16, product

log = logging.getLogger(__name__)

# Dense TFLOP/s in bf16 (fp16 where there is none) with sums in fp32. A name must match
# whole: laptop versions, slices of a GPU and models with a similar name are far slower.
_GPU_TFLOPS = {
    r"GB200": 2500,
    r"B200": 2250,
    r"H[128]00|H100 (80GB HBM3|SXM5?( 80GB)?)|GH200( \d+GB)?": 989,
    r"H[12]00 NVL": 835,
    r"H[18]00 PCIe": 756,
    r"L40S": 362,
    r"A[18]00([ -](SXM4?|PCIe|[48]0GB))*": 312,
    r"L40": 181,
    r"RTX 4090": 165,
    r"A40": 150,
    r"A10": 125,
    r"V100-SXM2-\d+GB": 125,
    r"L4": 121,
    r"V100-PCIE-\d+GB": 112,
    r"A10G": 70,
    r"T4": 65,
}


class Throughput(Callback):
    """Logs averages over the latest steps. Evaluating, sampling and saving are not counted."""

    def __init__(self, flops_per_token: int, peak_flops: float | None, is_peak_measured: bool = False) -> None:
        self.flops_per_token = flops_per_token
        self.peak_flops = peak_flops
        self.is_peak_measured = is_peak_measured
        self.window: deque[tuple[int, float]] = deque(maxlen=10)
        self.started = 0.0

    def before_dataloader(self, state: State, logger: Logger) -> None:
        self.started = time.perf_counter()

    def batch_end(self, state: State, logger: Logger) -> None:
        tokens = state.timestamp.token.value - state.previous_timestamp.token.value
        self.window.append((tokens, time.perf_counter() - self.started))
        tokens, seconds = map(sum, zip(*self.window, strict=True))
        steps_left = state.max_duration.value - state.timestamp.batch.value
        metrics = {
            "throughput/tokens_per_sec": tokens / seconds,
            "time/trained_tokens": state.timestamp.token.value,
            "time/step_sec": self.window[-1][1],
            "time/eta_sec": steps_left * seconds / len(self.window),
            "memory/peak_bytes": peak_bytes(state),
        }
        flops = tokens / seconds * self.flops_per_token
        if self.is_peak_measured and self.peak_flops and flops > self.peak_flops:
            log.warning("The run is faster than this CPU's measured peak, so MFU is left out. Set peak_flops for it.")
            self.peak_flops = None
        if self.peak_flops:
            metrics["throughput/mfu"] = flops / self.peak_flops
        if state.precision.value == Precision.AMP_FP16:
            metrics["loss_scale"] = state.scaler.get_scale()
        logger.log_metrics(metrics)


def peak_bytes(state: State) -> int:
    """The most memory that this rank has used: on its GPU, or else as a process."""
    if state.device.name == "gpu":
        return torch.cuda.max_memory_reserved()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def peak_flops(device: str, precision: str = "fp32") -> float | None:
    """What one rank could do at best: the maker's figure for a GPU, or a timed matrix product on a CPU."""
    if device == "gpu":
        return gpu_peak(torch.cuda.get_device_name())
    return cpu_peak(uses_bf16=Precision(precision).computes_in_bf16) if device == "cpu" else None


def gpu_peak(name: str) -> float | None:
    model = re.sub(r"^((NVIDIA|Tesla|GeForce) )+", "", name)
    return next((1e12 * peak for names, peak in _GPU_TFLOPS.items() if re.fullmatch(names, model, re.I)), None)


def cpu_peak(uses_bf16: bool = False) -> float:
    """One thread's best matrix product, times this rank's threads.

    The clock is the thread's own, so other work on the machine does not lower the result.
    """
    threads = torch.get_num_threads()
    dtypes = [torch.float32, *([torch.bfloat16] if uses_bf16 and has_native_bf16() else [])]
    torch.set_num_threads(1)
    try:
        return threads * max(map(_best_rate, dtypes))
    finally:
        torch.set_num_threads(threads)


def _best_rate(dtype: torch.dtype) -> float:
    matrix, rates, spent = torch.ones(512, 512, dtype=dtype), list[float](), 0.0
    while spent < 0.06:
        start, count = time.thread_time(), 0
        while (seconds := time.thread_time() - start) < 0.01:  # some systems' clocks tick no faster
            product(matrix, matrix.T)
            count += 1
        rates.append(count * 2 * len(matrix) ** 3 / seconds)
        spent += seconds
    return max(rates)
