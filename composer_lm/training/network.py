"""A job's task and network, with the weights that it starts from, and its teacher."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from composer.utils import reproducibility

from composer_lm.checkpoints.state_io import load_weights
from composer_lm.distributed.collectives import Ranks
from composer_lm.distributed.precision import Precision
from composer_lm.models.loading.trained import load_model
from composer_lm.models.network import Network, parameters_on_meta
from composer_lm.models.pretrained import ARCHITECTURE, Notes, Origin, Pretrained
from composer_lm.models.probes import check_attention
from composer_lm.tasks.choice import require_task
from composer_lm.tasks.task import Task
from composer_lm.training import meta_init
from composer_lm.training.export_checks import check_export
from composer_lm.training.job import Job
from composer_lm.training.resume import Start
from data_tools.common.errors import InputError
from data_tools.tokenizing.tokenizer import fingerprint


def build_task(
    job: Job, start: Start, ranks: Ranks, device: str, precision: Precision, teacher: Network | None, notes: Notes
) -> tuple[Task, Callable[[Task], None] | None]:
    """The task and, if `init_device: meta` has left its network without weights, the function that gives it them.

    What the model reports of how it made its weights goes into `notes`.
    """
    once = partial(_with_forked_rng, ranks.first)
    origin = Origin(job.tokenizer, precision.weight_dtype, job.recipe.seed, job.train.read_tokens, once, notes)
    network, pretrained = _network(job, start, ranks, origin)
    if start.state and start.state.record.format_version < 4:
        network.continue_as_first_released()
    network.report()
    check_export(job, network, ranks, is_new=not start.state)
    offered = {"network": network, "tokenizer": job.tokenizer, "teacher": teacher, "settings": job.recipe.distillation}
    offered["label_counts"] = job.train.label_counts
    lacks_weights = any(parameter.is_meta for parameter in network.parameters())
    fill = partial(meta_init.fill, job, start, device, pretrained=pretrained) if lacks_weights else None
    task = job.task.build(job.clock, **offered)
    task.ranks = ranks
    return task, fill


def _network(job: Job, start: Start, ranks: Ranks, origin: Origin) -> tuple[Any, dict[str, torch.Tensor] | None]:
    """The network and, if it is a pretrained one on the meta device, the weights that this rank will send to all."""
    recipe, fsdp = job.recipe, job.recipe.fsdp_config
    is_meta = fsdp is not None and fsdp.init_device == "meta"
    reproducibility.seed_all(recipe.seed)  # alike on every rank, since FSDP2 does not broadcast the first weights
    description = recipe.component("model").build(job.clock, **job.model_options)
    if not isinstance(description, Pretrained):
        with parameters_on_meta() if is_meta else nullcontext():
            network = description.build()
        if is_meta:
            meta_init.check_can_initialise(job, network)
        elif start.weights:
            _load_weights(network, start.weights.path)
        return network, None
    is_meta &= job.world.size > 1  # a single rank has to load it all anyway
    if start.state:
        restore = partial(description.restore, start.state.path / ARCHITECTURE)
        return (meta_init.without_weights(job, restore), {}) if is_meta else (restore(), None)
    if is_meta:
        alone = replace(origin, once=partial(_with_forked_rng, lambda work: work()))
        load = partial(_pretrained, job, description, start, alone)
        return meta_init.loaded_on_first_rank(job, description, load, ranks, origin.notes)
    return _pretrained(job, description, start, origin), None


def _pretrained(job: Job, description: Pretrained, start: Start, origin: Origin) -> Any:
    """The whole network with its first weights."""
    if not start.weights:
        return description.start(origin)
    network = description.build()
    if (saved := start.weights.path / ARCHITECTURE).exists():  # if not, loading reports the mismatch
        network.inherit(saved)
    _load_weights(network, start.weights.path)
    job.task_class.check_network(network, str(job.recipe.load_path), job.isolates_documents)
    return network


def _with_forked_rng(share: Callable[[Callable[[], Any]], Any], work: Callable[[], Any]) -> Any:
    with torch.random.fork_rng(devices=[]):  # the ranks' generators must stay alike
        return share(work)


def _load_weights(network: torch.nn.Module, checkpoint: Path) -> None:
    load_weights(torch.nn.ModuleDict({"network": network}), checkpoint)  # the names that a task gives them


def load_teacher(job: Job, precision: Precision) -> Network | None:
    if not job.recipe.distillation:
        return None
    name = job.recipe.distillation.teacher
    with job.recipe.place("distillation.teacher").blamed_for(InputError):
        teacher = load_model(name, trust_remote_code=bool(job.model_options.get("trust_remote_code")))
        require_task(teacher.network, "causal_lm", f"{name} is a classifier and predicts no tokens. Name a causal one.")
        job.train.first.check_tokenizer(fingerprint(teacher.tokenizer), "the teacher's")
        if teacher.network.max_seq_len < job.clock.seq_len:
            raise InputError(f"it takes only {teacher.network.max_seq_len} tokens. Lower max_seq_len.")
        if job.isolates_documents:
            check_attention(teacher.network, name, isolates=True)
    teacher.network.isolates_documents = job.isolates_documents
    return teacher.network.to(precision.weight_dtype)
