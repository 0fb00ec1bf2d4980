"""How many bytes a job needs on each device. `make rehearse` compares these estimates with what torch allocates."""

from torch import nn

from composer_lm.distributed import sharding
from composer_lm.distributed.precision import Precision
from composer_lm.models.network import ElementSizes, Trainable, blocks_of
from composer_lm.models.ops.head_loss import chunk_positions
from composer_lm.optim.muon import muon_matrices
from composer_lm.training.job import Job

_CUBLAS_WORKSPACE = 64 << 20


def held_bytes(job: Job, network: Trainable, precision: str, teacher: Trainable | None = None) -> float:
    """What a device holds whatever the microbatch."""
    size, fsdp = _stored_size(precision), sharding.settings(job)
    held = _sharded(job, _weights_and_slots(job, network, precision)) + (size * _count(teacher) if teacher else 0)
    if fsdp is None:
        buckets = size * _count(network, trained=True) if job.data_parallel.size > 1 else 0
        embeddings = sum(_count(module) for module in network.modules() if isinstance(module, nn.Embedding))
        casts = 2 * (_count(network) - embeddings) if Precision(precision).autocasts else 0
        return held + buckets + casts
    gathered, _ = _exchanged_sizes(job, precision)
    if fsdp.sharding_strategy != "SHARD_GRAD_OP":
        return held + gathered * (_count(network) - sum(map(_count, blocks_of(network))))
    return held + gathered * _count(network)


def least_bytes(job: Job, network: Trainable, precision: str) -> float:
    """A lower bound: a rank's share of the weights, the gradients and what is known of the optimizer's state."""
    return _sharded(job, _weights_and_slots(job, network, precision, unknown_slots=0))


def activation_bytes(job: Job, network: Trainable, precision: str) -> float:
    """The bytes of one token's activations, on a CPU. Autocast leaves the norms and the residual stream in fp32."""
    kept = network.activation_bytes_per_token() * {"fp32": 1, "bf16": 0.5}.get(precision, 0.7)
    if job.recipe.fsdp_config and job.recipe.fsdp_config.activation_checkpointing is True:
        blocks = max(1, len(blocks_of(network)))
        kept *= min(1, 0.1 + 2 / blocks)  # each block's input, and one block with its gradients
    return kept + (32 * network.vocab_size if job.recipe.distillation else 0)  # whole logits, several times over


class GpuPasses:
    """What a microbatch adds to `held_bytes` on a GPU. The peak is in the loss, in a block's backward pass, at the end
    of the backward pass, or in an evaluation."""

    def __init__(self, job: Job, network: Trainable, precision: str) -> None:
        self.job, self.network = job, network
        self.is_compiled = job.recipe.compile_config is not None
        self.fsdp, self.stored = sharding.settings(job), _stored_size(precision)
        self.gathered, self.reduced = _exchanged_sizes(job, precision)
        self.sizes = ElementSizes(products=4 if precision == "fp32" else 2, stream=self.gathered)
        self.per_token = network.gpu_activation_bytes_per_token(self.sizes, self.is_compiled)
        blocks = blocks_of(network)
        self.blocks, self.block = max(1, len(blocks)), max(map(_count, blocks), default=0)
        self.trained = _count(network, trained=True)
        self.trained_in_a_block = max((_count(block, trained=True) for block in blocks), default=0)
        self.trained_elsewhere = self.trained - sum(_count(block, trained=True) for block in blocks)
        tables = [table for table in network.embedding_parameters() if table.ndim == 2]
        self.d_model = max((table.size(1) for table in tables), default=0)
        self.head_trains = any(table.requires_grad for table in tables)

    def peak(self, rows: int, recomputes: bool) -> float:
        most_rows, width = self.job.device_batch_shape
        tokens, accumulates = rows * width, rows < most_rows
        stream, block = tokens * self.d_model * self.sizes.stream, tokens * self.per_token / self.blocks
        kept = self.blocks * (stream if recomputes else block)
        # `held_bytes` counts the gradients, but they do not exist yet when a step's first microbatch peaks.
        unallocated = 0 if accumulates else _sharded(self.job, self.stored * self.trained)
        unsharded_gradients = self.reduced * self.trained if accumulates and sharding.stays_gathered(self.job) else 0
        if self.fsdp:
            regathered = 0 if self.fsdp.sharding_strategy == "SHARD_GRAD_OP" else 2 * self.gathered * self.block
            buffers = regathered + (self.gathered + 2 * self.reduced) * self.trained_in_a_block
            at_the_end = (self.gathered + self.reduced) * self.trained_elsewhere
        else:  # one graph returns all its gradients at once
            buffers = 0
            at_the_end = self.stored * (self.trained if self.is_compiled and accumulates else self.trained_elsewhere)
        in_the_loss = kept + stream + self._loss(tokens)
        working = (recomputes + (0.1 if self.is_compiled else 0.3)) * block  # the gradients of its activations
        in_a_block = kept + working + buffers + self.gathered * self.trained_elsewhere / 2
        training = unsharded_gradients + max(in_the_loss - unallocated, in_a_block - unallocated, at_the_end)
        return _CUBLAS_WORKSPACE + max(training, self._evaluation(rows))

    def _loss(self, tokens: int) -> float:
        vocab, size = self.network.logits_per_token, self.sizes.products
        if not vocab:
            return 0
        if self.job.recipe.distillation:  # whole logits, several times over
            return tokens * vocab * (2 * size if self.is_compiled and not self.fsdp else 24 + 2 * size)
        if self.network.holds_whole_logits:
            return tokens * vocab * (3 * size if self.is_compiled else 12 + size)
        with_fp32_copy = 4 if size == 4 else 4 + size
        chunk = min(tokens, chunk_positions(vocab, "cuda"))
        logits = chunk * vocab * (2 * size if self.is_compiled else with_fp32_copy)
        head = vocab * self.d_model * (size + with_fp32_copy * self.head_trains)  # padded, and its gradient
        return logits + head + tokens * self.d_model * (size + 4)

    def _evaluation(self, rows: int) -> float:
        """An evaluation's whole logits. It is not compiled, so they can take more than in training, unlike all else."""
        if not (self.job.evals and self.network.holds_whole_logits):
            return 0
        tokens = (self.job.recipe.device_eval_batch_size or rows) * self.job.clock.seq_len
        return tokens * self.network.vocab_size * (8 + self.sizes.products)


def _weights_and_slots(job: Job, network: Trainable, precision: str, unknown_slots: int = 2) -> float:
    """The bytes of the whole model's weights, gradients, the optimizer's state and any average."""
    size, trained = _stored_size(precision), _count(network, trained=True)
    optimizer = job.recipe.component("optimizer")
    options = optimizer.arguments(job.clock, params=[], model=None)
    match optimizer.name:
        case "muon":
            matrices = muon_matrices(network.parameter_roles(), options["stacked_matrices"])
            slots = size * (2 * trained - sum(matrix.numel() for matrix in matrices if matrix.requires_grad))
        case "anyprecision_adamw":
            moments = sum(2 if options[key] == "bf16" else 4 for key in ("momentum_dtype", "variance_dtype"))
            slots = trained * (moments + size * options["kahan_summation"])
        case "sgd" | "decoupled_sgdw":
            slots = trained * size * bool(options["momentum"])
        case "lion" | "decoupled_lionw":
            slots = trained * size
        case "adamw" | "decoupled_adamw":
            slots = trained * size * 2
        case "paged_adamw":
            slots = trained * 4 * unknown_slots  # they can leave for the host
        case _:
            slots = trained * size * unknown_slots
    average = 4 * trained if job.recipe.algorithms.keys() & {"ema", "swa"} else 0
    quantized = sum(p.numel() for p in network.parameters() if not p.is_floating_point())
    return size * (_count(network) + trained) + quantized + slots + average


def _sharded(job: Job, whole: float) -> float:
    fsdp = sharding.settings(job)
    return 0 if fsdp and fsdp.cpu_offload else whole / sharding.shard_degree(job)


def _stored_size(precision: str) -> int:
    return Precision(precision).weight_dtype.itemsize


def _exchanged_sizes(job: Job, precision: str) -> tuple[int, int]:
    """The bytes of a weight as the blocks get it, and of a gradient as FSDP sums it."""
    fsdp, stored = sharding.settings(job), _stored_size(precision)
    if not (fsdp and Precision(precision).autocasts):
        return stored, stored
    return {"FULL": (4, 4), "DEFAULT": (2, 4), "PURE": (2, 2)}[fsdp.mixed_precision]


def _count(module: nn.Module, trained: bool = False) -> int:
    return sum(p.numel() for p in module.parameters() if p.requires_grad or (p.is_floating_point() and not trained))
