"""Writing a model for plain transformers, and proving that what was written is that model."""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from composer_lm.models.hf.attention import caps_scores
from composer_lm.models.hf.hub import HubModel
from composer_lm.models.hf.network import HFNetwork
from composer_lm.models.loading.own_format import DESCRIPTION, read_classifier
from composer_lm.models.network import Network
from composer_lm.models.probes import distance
from data_tools.common.errors import InputError

log = logging.getLogger(__name__)

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_SAME = 1e-4  # of the logits' spread: what fp32's sums in another order can cause
_ROUNDED = 0.1  # what weights of 16 bits may cause, at the median position
_RUINED = 0.5  # what only an overflow causes
_PROBE_TOKENS = 48

Logits = Callable[[Tensor], Tensor]


def write_checked(network: Any, tokenizer: Any, folder: Path, dtype: str = "fp32") -> str:
    """Export a network in fp32 and eval mode, load the files again, and refuse unless they give its logits."""
    kind = network.export(folder, tokenizer)
    fix = f"If {type(network).__name__} or one of its layers is your own, give it a `to_hf` that builds the same model."
    check_files(network, folder, dtype, lambda: _loaded(network, folder), fix)
    return kind


def check_files(
    network: Any, folder: Path, dtype: str, load: Callable[[], Logits], fix: str, is_rounded: bool = False
) -> None:
    """Compare the files that `load` reads with the network, and again once they are cast to `dtype`.

    With `is_rounded`, the network's frozen weights may have been rounded to 16 bits, and those in the files not.
    """
    ids = _probe(network)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        expected = _logits_of(network)(ids)
        found = _difference(expected, load()(ids), is_rounded)
        if not found <= (_ROUNDED if is_rounded else _SAME):
            raise InputError(
                f"The export would be another model than the trained one: their logits differ by {found:.2%} of their "
                f"spread. {fix}"
            )
        if dtype != "fp32":
            cast_files(folder, dtype)
            found = _difference(expected, load()(ids), is_rounded=True)
            problem = f"In {dtype}, the logits are off by {found:.0%} of their spread. Export with --dtype fp32."
            if not found <= _RUINED:
                raise InputError(problem)
            if found > _ROUNDED:
                log.warning(problem)
    log.info(f"The export's logits differ from the trained model's by {found:.1e} of their spread.")


def _probe(network: Any) -> Tensor:
    """Random ids from the lower half of the vocabulary, as the tokens that stand for images come last."""
    shape = (2, min(_PROBE_TOKENS, network.max_seq_len))
    return torch.randint(max(1, network.vocab_size // 2), shape, generator=torch.Generator().manual_seed(0))


def _logits_of(network: Any) -> Logits:
    if isinstance(network, Network):
        return network.logits
    return lambda ids: network(ids, torch.full([len(ids)], ids.size(1)))


def _difference(expected: Tensor, found: Tensor, is_rounded: bool) -> float:
    """Rounding may send a token to another expert, so then the median position counts."""
    if expected.shape != found.shape:
        return torch.inf
    if not is_rounded or expected.ndim == 2:
        return distance(expected, found)
    return float(torch.tensor(list(map(distance, expected.flatten(0, 1), found.flatten(0, 1)))).median())


def _loaded(network: Any, folder: Path) -> Logits:
    if (folder / DESCRIPTION).exists():
        return _logits_of(read_classifier(folder, runs_own_code(network)))
    hub = HubModel("the export", None, runs_own_code(network), exact_attention(network), str(folder))
    if isinstance(network, Network):
        return logits_of_plain(hub.load(AutoModelForCausalLM, hub.config(), torch.float32), use_cache=False)
    return logits_of_plain(hub.load(AutoModelForSequenceClassification, hub.config(), torch.float32))


def runs_own_code(network: Any) -> bool:
    """Whether the network has been trusted to run code that came with its model. Only then is its export."""
    return any(type(module).__module__.startswith("transformers_modules") for module in network.modules())


def exact_attention(network: Any) -> str | None:
    """The attention with which plain transformers computes all that the network does. None for its default."""
    return "eager" if isinstance(network, HFNetwork) and caps_scores(network.model) else None


def logits_of_plain(model: Any, **options: Any) -> Logits:
    return lambda ids: model.eval()(input_ids=ids, **options).logits


def cast_files(folder: Path, dtype_name: str) -> None:
    """Cast the weights that were saved in fp32."""
    size, dtype = 0, _DTYPES[dtype_name]
    for file in folder.glob("*.safetensors"):
        weights = {
            name: w.to(dtype, copy=True) if w.is_floating_point() else w.clone() for name, w in load_file(file).items()
        }
        size += sum(weight.nbytes for weight in weights.values())
        file.unlink()  # and not written in place, as a model that was loaded from it may still map it
        save_file(weights, file, {"format": "pt"})
    name = str(dtype).removeprefix("torch.")
    for file in (*folder.glob("config.json"), *folder.glob("*.index.json")):
        file.write_text(json.dumps(_restated(json.loads(file.read_bytes()), name, size), indent=2) + "\n")


def _restated(settings: dict[str, Any], dtype: str, size: int) -> dict[str, Any]:
    new: dict[str, Any] = {"torch_dtype": dtype, "dtype": dtype, "total_size": size}
    return {
        key: _restated(value, dtype, size) if isinstance(value, dict) else new.get(key, value)
        for key, value in settings.items()
    }
