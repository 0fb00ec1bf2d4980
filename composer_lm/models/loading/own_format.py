"""A network from its recipe's `model` section and its weights, as a checkpoint or an export of our own holds them."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from composer_lm import registry
from composer_lm.models.pretrained import ARCHITECTURE, Pretrained
from composer_lm.recipe.components import Component
from composer_lm.recipe.places import Place
from data_tools.common.errors import InputError

DESCRIPTION = "classifier.json"
FORMAT_VERSION = 2
_WEIGHTS = "model.safetensors"


def rebuild(
    model: dict[str, Any], folder: Path, weights: dict[str, Any], shown_as: str, trust_remote_code: bool
) -> Any:
    from composer_lm.models.network import parameters_on_meta

    options = {key: value for key, value in model.items() if key != "name"}
    if options.get("trust_remote_code"):
        options["trust_remote_code"] = trust_remote_code  # a file cannot grant that
    component = Component(registry.models, model["name"], options, Place("model", {"": shown_as}))
    component.check_keys()
    if isinstance(description := component.build(), Pretrained):
        network = description.restore(folder / ARCHITECTURE)
    else:
        with parameters_on_meta():
            network = description.build()
    network.load_state_dict(weights, assign=True)
    return network.float().eval()  # whatever it was trained in


def write_classifier(network: Any, folder: Path) -> None:
    """Save a classifier whose head no Hugging Face class has."""
    from safetensors.torch import save_file

    model = {"name": "hf_classifier", **asdict(network.options)}
    (folder / DESCRIPTION).write_text(json.dumps({"format_version": FORMAT_VERSION, "model": model}, indent=2))
    network.save_architecture(folder / ARCHITECTURE)
    save_file({name: w.clone().contiguous() for name, w in network.state_dict().items()}, folder / _WEIGHTS)


def read_classifier(folder: Path, trust_remote_code: bool) -> Any:
    from safetensors.torch import load_file

    saved = json.loads((folder / DESCRIPTION).read_bytes())
    if saved["format_version"] > FORMAT_VERSION:
        raise InputError(f"{folder} has the newer format {saved['format_version']}. Upgrade composer-lm.")
    return rebuild(saved["model"], folder, load_file(folder / _WEIGHTS), str(folder), trust_remote_code)
