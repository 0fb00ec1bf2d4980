"""Mixtures of experts: how many of them a token uses, and the loss that keeps their load in balance."""

import inspect
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from composer_lm.models.network import IGNORE

log = logging.getLogger(__name__)

# Each maker has its own names for these.
_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_CHOSEN = ("num_experts_per_tok", "moe_top_k", "moe_topk", "moe_k", "top_k_experts", "num_experts_per_token")
_WEIGHTS = ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight")


def routing(model: Any) -> tuple[int, int] | None:
    """A layer's number of experts, and how many of them a token goes to."""
    count, chosen = _setting(model, _COUNTS), _setting(model, _CHOSEN)
    return (count, chosen) if isinstance(count, int) and isinstance(chosen, int) and count > 1 else None


def reports_routing(model: Any) -> bool:
    """Whether its configuration asks for the routers' logits, which is what turns the balancing loss on."""
    return bool(getattr(model.config.get_text_config(), "output_router_logits", False))


def balancing_weight(model: Any) -> float:
    return float(_setting(model, _WEIGHTS) or 0) if reports_routing(model) and has_balancing_loss(model) else 0.0


def has_balancing_loss(model: Any) -> bool:
    """Whether transformers computes one for this architecture."""
    return "aux_loss" in inspect.unwrap(type(model).forward).__code__.co_varnames


def real_tokens(targets: Tensor) -> Tensor:
    """The tokens up to each row's last target. Those after it are padding, which must not count in the balance."""
    is_input = (targets != IGNORE).flip(1).cummax(1).values.flip(1)
    is_real = is_input | is_input.roll(1, 1)
    is_real[:, 0] = is_input[:, 0]
    is_real[0, 0] |= ~is_real.any()  # or the loss would be 0 / 0
    return is_real


@contextmanager
def with_mask_inside(model: Any, mask: Tensor | None) -> Iterator[None]:
    """Give the layers this attention mask. The one that the model is given then only weighs its balancing loss."""

    def replace_mask(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {"attention_mask": mask}

    with model.base_model.register_forward_pre_hook(replace_mask, with_kwargs=True):
        yield


def report(model: Any) -> None:
    """Say how a mixture of experts will be balanced."""
    if not (found := routing(model)):
        return
    experts = f"Each token goes to {found[1]} of {found[0]} experts"
    if not has_balancing_loss(model):
        log.warning(
            f"{experts}. transformers has no balancing loss for this architecture, so nothing evens their load."
        )
    elif weight := balancing_weight(model):
        log.info(f"{experts}. The balancing loss has the weight {weight:g}, and is taken over each microbatch.")
    elif not reports_routing(model):
        log.warning(
            f"{experts}, and the model's configuration has no balancing loss. "
            "To even their load, set model.config_overrides.output_router_logits=true."
        )


def _setting(model: Any, names: tuple[str, ...]) -> Any:
    config = model.config.get_text_config()
    holders = (config, getattr(config, "ffn_config", None))  # DBRX's
    return next((value for each in holders for name in names if (value := getattr(each, name, None))), None)
