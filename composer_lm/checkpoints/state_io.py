"""Reading Composer's state, full or sharded. Either loads under any ranks, and loading runs no code from the file."""

import copy
import datetime
import math
import pickle
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed.checkpoint as sharded_files
from torch import Tensor
from torch.distributed.checkpoint import CheckpointException, TensorStorageMetadata
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.torch_version import TorchVersion

from composer_lm import compat
from composer_lm.checkpoints.record import FILENAME, Record
from composer_lm.checkpoints.snapshot import FULL
from composer_lm.checkpoints.store import shared_beside
from composer_lm.distributed.wrappers import plain_name
from data_tools.common.errors import InputError
from data_tools.common.storage import Store

if TYPE_CHECKING:
    from composer import Logger, State

AVERAGE = "average"  # the slot of a parameter's optimizer state that holds its EMA or SWA
_ALSO_SAFE: list[Any] = [datetime.timedelta, TorchVersion]


def load_state(state: "State", logger: "Logger", folder: Path, forget: set[str]) -> list[str]:
    """Have Composer load a checkpoint, except the optimizer's settings and the callbacks to `forget`.

    Returns the names of the weights that came from the shared folder.
    """
    from composer import Callback

    saved, frozen = _read_with_frozen(folder, state.model, weights_alone=False)
    # As a list, Composer would pass each algorithm's saved `repr` to `eval`.
    saved["algorithms"] = dict(saved["algorithms"])
    saved["callbacks"] = {name: kept for name, kept in saved["callbacks"].items() if name not in forget}
    # Composer warns of each callback that a checkpoint lacks, though a new one without state loses nothing.
    stateless = [type(c).__qualname__ for c in state.callbacks if type(c).load_state_dict is Callback.load_state_dict]
    saved["callbacks"] = {name: {} for name in stateless} | saved["callbacks"]
    del saved["run_name"], saved["rank_zero_seed"]
    if not saved.get("scaler", {}).get("GradScaler"):  # saved without fp16, it is empty, which an enabled one refuses
        saved.pop("scaler", None)
    for optimizer_state in saved["optimizers"].values():
        optimizer_state.setdefault("state", {})
    optimizer = state.optimizers[0]
    settings = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
    fsdp = state.fsdp_config
    saving_as = fsdp and fsdp.state_dict_type
    if fsdp:
        fsdp.state_dict_type = "sharded"  # which is how `read_state` has laid the tensors out
    slots = next(iter(saved["optimizers"].values()))["state"]
    with _frozen_if_never_stepped(state.model, slots), warnings.catch_warnings():
        for name in forget:
            warnings.filterwarnings("ignore", f"{re.escape(name)} is not in the state_dict")
        state.load_state_dict(saved, logger, strict=True)
    if fsdp:
        fsdp.state_dict_type = saving_as
    for group, chosen in zip(optimizer.param_groups, settings, strict=True):
        group.update(chosen)
    return frozen


@contextmanager
def _frozen_if_never_stepped(model: torch.nn.Module, slots: Mapping[str, Any]) -> Iterator[None]:
    """torch wants optimizer state for every weight that trains, and one that has been frozen so far has none."""
    stepped = set(map(plain_name, slots))
    idle = [p for n, p in model.named_parameters() if p.requires_grad and stepped and plain_name(n) not in stepped]
    for parameter in idle:
        parameter.requires_grad_(False)
    yield
    for parameter in idle:
        parameter.requires_grad_()


def read_weights(folder: Path, model: torch.nn.Module | None = None) -> dict[str, Tensor]:
    """The weights for use: the averaged ones, if the run kept an average. Whole, or sharded as in `model`."""
    saved = read_state(folder, model, weights_alone=True)
    optimizer: dict[str, Any] = next(iter(saved.get("optimizers", {}).values()), {})
    averages = {name: slots[AVERAGE] for name, slots in optimizer.get("state", {}).items() if AVERAGE in slots}
    return saved["model"] | averages


def read_task_state(folder: Path) -> dict[str, Any] | None:
    """What the run's task keeps in its checkpoints, if anything."""
    file = _state_files(folder)[0]
    with _refusing_code(folder):
        saved = _read(file, {}, True) if file.name == FULL else _read_sharded(file.parent, {}, False, part="callbacks")
    return copy.deepcopy(saved.get("callbacks", {}).get("TaskState"))


def weight_readers(folder: Path) -> dict[str, Callable[[], Tensor]]:
    """For each weight that `read_weights` would give, a function that reads it alone."""
    weights, averages = {}, {}
    with _refusing_code(folder):
        for file in reversed(_state_files(folder)):
            for path, read in (_mapped_tensors if file.name == FULL else _sharded_tensors)(file):
                if path[1] == "model":
                    weights[path[2]] = read
                elif path[1] == "optimizers" and path[-1] == AVERAGE:
                    averages[path[-2]] = read
    return weights | averages


def _mapped_tensors(file: Path) -> Iterator[tuple[tuple[Any, ...], Callable[[], Tensor]]]:
    waiting: list[tuple[tuple[Any, ...], Any]] = [((), torch.load(file, "cpu", weights_only=True, mmap=True))]
    for path, value in waiting:
        if isinstance(value, dict):
            waiting += [((*path, key), inner) for key, inner in value.items()]
        elif isinstance(value, Tensor):
            yield path, value.detach


def _sharded_tensors(file: Path) -> Iterator[tuple[tuple[Any, ...], Callable[[], Tensor]]]:
    reader = compat.SafeReader(file.parent)
    metadata = reader.read_metadata()
    reader.read_metadata = lambda *_, **__: metadata  # type: ignore[method-assign]

    def read(key: str, entry: TensorStorageMetadata) -> Tensor:
        flat = {key: torch.empty(entry.size, dtype=entry.properties.dtype)}
        sharded_files.load(flat, storage_reader=reader, planner=compat.SafePlanner(), no_dist=True)
        return flat[key]

    for key, entry in metadata.state_dict_metadata.items():
        if isinstance(entry, TensorStorageMetadata):
            yield metadata.planner_data[key], partial(read, key, entry)


def load_weights(model: torch.nn.Module, folder: Path) -> None:
    """Load a checkpoint's weights into a model, sharded or not."""
    weights = read_weights(folder, model)
    saved, wanted = ({name: tuple(w.shape) for name, w in each.items()} for each in (weights, model.state_dict()))
    for name in sorted(saved | wanted):
        if saved.get(name) != wanted.get(name):
            raise InputError(
                f"The weights at load_path are of another model: {name} is {saved.get(name, 'absent')} there, and "
                f"{wanted.get(name, 'absent')} here. Give `model` the values in that checkpoint's recipe.yaml."
            )
    model.load_state_dict(weights)


def read_state(folder: Path, model: torch.nn.Module | None = None, weights_alone: bool = False) -> dict[str, Any]:
    """Composer's state, with each weight and its optimizer state sharded as it is in `model`."""
    return _read_with_frozen(folder, model, weights_alone)[0]


def _read_with_frozen(
    folder: Path, model: torch.nn.Module | None, weights_alone: bool
) -> tuple[dict[str, Any], list[str]]:
    parameters = model.named_parameters() if model else ()
    layout = {name.replace("_checkpoint_wrapped_module.", ""): p for name, p in parameters if isinstance(p, DTensor)}
    own, *shared = _state_files(folder)
    with _refusing_code(folder):
        saved = _read(own, layout, weights_alone)
        frozen = {name: weight for file in shared for name, weight in _read(file, layout, True)["model"].items()}
    saved["model"] = frozen | saved.get("model", {})
    return saved, list(frozen)


@contextmanager
def _refusing_code(folder: Path) -> Iterator[None]:
    try:
        with torch.serialization.safe_globals(_ALSO_SAFE):
            yield
    except (pickle.UnpicklingError, CheckpointException) as error:
        foreign = re.search(r"GLOBAL ([\w.]+)", str(error))
        if not foreign:
            raise
        raise InputError(
            f"The checkpoint in {folder} holds an object of the class {foreign[1]}, and loading that could run any "
            "code. If the class is yours, save plain data instead, or pass it to torch.serialization.add_safe_globals "
            "in a file under `code_paths`."
        ) from None


def _state_files(folder: Path) -> list[Path]:
    """The `state.pt` or `.metadata` of a checkpoint, and then that of its frozen weights, if those are apart."""
    if not (folder / FILENAME).exists():
        return [folder / FULL if (folder / FULL).exists() else next(folder.glob("*/.metadata"))]
    # By the record, since a killed save may have left files of the other kind.
    record, shared = Record.decode((folder / FILENAME).read_bytes()), shared_beside(Store(str(folder))).path
    files = [*(folder / name for name in record.files), *(shared / name for name in record.shared)]
    return [file for file in files if file.name in (FULL, ".metadata")]


def _read(file: Path, layout: Mapping[str, DTensor], weights_alone: bool) -> dict[str, Any]:
    if file.name == FULL:
        return _shard(torch.load(file, "cpu", weights_only=True, mmap=True)["state"], (), layout)
    return _read_sharded(file.parent, layout, weights_alone)


def files_for_shards(shards: Collection[int], degree: int, folder: Path) -> set[str]:
    """The files of sharded state that ranks will read if they hold these `shards` of a model cut into `degree`."""
    with _refusing_code(folder):
        metadata = compat.SafeReader(folder).read_metadata()
    entries, paths = metadata.state_dict_metadata, metadata.planner_data
    tensors = {key: entry for key, entry in entries.items() if isinstance(entry, TensorStorageMetadata)}
    weights = {paths[key][2]: entry.size for key, entry in tensors.items() if paths[key][1:2] == ("model",)}
    unread = set()
    for key, entry in tensors.items():
        if entry.size and any(weights.get(name) == entry.size for name in paths[key]):  # as in `_sharded_parameter`
            rows = math.ceil(entry.size[0] / degree)
            for chunk in entry.chunks:
                start, end = chunk.offsets[0], chunk.offsets[0] + chunk.sizes[0]
                is_whole = chunk.sizes == entry.size  # then it may be a buffer, which every rank holds
                if not (is_whole or any(start < (shard + 1) * rows and shard * rows < end for shard in shards)):
                    unread.add((key, chunk.offsets))
    stored = metadata.storage_data.items()
    return {place.relative_path for index, place in stored if (index.fqn, index.offset) not in unread}


def _sharded_parameter(path: tuple[Any, ...], shape: torch.Size, layout: Mapping[str, DTensor]) -> DTensor | None:
    """The parameter that the tensor at `path` belongs to, if that is sharded and the two have one shape."""
    parameter = next((layout[key] for key in path if key in layout), None)
    return parameter if parameter is not None and parameter.shape == shape else None


def _shard(value: Any, path: tuple[Any, ...], layout: Mapping[str, DTensor]) -> Any:
    if isinstance(value, dict):
        return {key: _shard(inner, (*path, key), layout) for key, inner in value.items()}
    if not isinstance(value, Tensor) or not (layout or "optimizers" in path):
        return value
    parameter = _sharded_parameter(path, value.shape, layout)
    if parameter is not None:
        value = distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
        value = value.to(parameter.device)
    return value.clone()  # the optimizer keeps what it is given, and this is a view of a file that will be removed


def _read_sharded(
    folder: Path, layout: Mapping[str, DTensor], weights_alone: bool, part: str | None = None
) -> dict[str, Any]:
    """Read what the files hold. Composer reads only the keys that a fresh state has, and fails on any that is new."""
    reader = compat.SafeReader(folder)
    metadata = reader.read_metadata()
    flat: dict[str, Any] = {}
    for key, entry in metadata.state_dict_metadata.items():
        path = metadata.planner_data[key]
        if (weights_alone and path[1:2] != ("model",) and path[-1] != AVERAGE) or (part and path[1:2] != (part,)):
            continue
        flat[key] = None
        if isinstance(entry, TensorStorageMetadata):
            like, dtype = _sharded_parameter(path, entry.size, layout), entry.properties.dtype
            flat[key] = torch.empty(entry.size, dtype=dtype) if like is None else torch.empty_like(like, dtype=dtype)
    sharded_files.load(flat, storage_reader=reader, planner=compat.SafePlanner(), no_dist=True)
    saved = compat.unflatten(flat, metadata)["state"]
    if not weights_alone:
        (saved["callbacks"],) = saved["callbacks"]
    return saved
