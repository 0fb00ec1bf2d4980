"""A plan in words. The recipe comes first, so that the figures are what stays on the screen."""

from collections.abc import Iterator
from typing import Any

import yaml

from composer_lm.workflows.plan import GIB


def describe(plan: dict[str, Any]) -> Iterator[str]:
    yield yaml.safe_dump(plan["recipe"], sort_keys=False, allow_unicode=True)
    batch, sharding = plan["batch"], f", {plan['sharding']}" if plan["sharding"] else ""
    facts = {
        "Parameters": f"{plan['parameters']:,} ({plan['trainable_parameters']:,} trainable, "
        f"{plan['frozen_parameters']:,} frozen)",
        "Devices": f"{plan['world_size']} × {plan['device']}, {plan['precision']}{sharding}",
        "Each step": f"{batch['rows']:,} rows × {batch['seq_len']:,} = {batch['tokens']:,} tokens",
        "Each rank": f"{batch['rows_per_rank']:,} rows a step, in {batch['microbatches']:,} × "
        f"{batch['microbatch']:,} rows{', with activation checkpointing' * plan['activation_checkpointing']}",
        "The run": f"{plan['steps']:,} steps, {plan['tokens']:,} tokens "
        f"({plan['tokens'] / plan['parameters']:,.1f} for each parameter)",
        "Data": f"{plan['passes']:,.2f} passes; an epoch is {plan['steps_per_epoch']:,} steps",
        "FLOPs": f"{plan['flops']:.3g} ({plan['flops_per_token']:.3g} a token)",
        "Memory": _memory(plan["memory"]),
    }
    yield from (f"{name:<12}{fact}" for name, fact in facts.items())
    yield from _streams(plan)
    yield from _phases(plan["phases"])
    width = max(map(len, plan["durations"])) + 2
    yield f"\n{'Duration':<{width}}{'written':>10}{'steps':>12}{'tokens':>18}"
    for key, duration in plan["durations"].items():
        length = f"{duration['steps']:>12,}{duration['tokens']:>18,}" if "steps" in duration else "  by the wall clock"
        yield f"{key:<{width}}{duration['written']:>10}{length}"
    yield "\nAssumptions"
    yield from (f"- {assumption}" for assumption in plan["assumptions"])


def _streams(plan: dict[str, Any]) -> Iterator[str]:
    if tokens := plan["tokens_by_stream"]:
        width = max(map(len, ["Stream", *tokens])) + 2
        yield f"\n{'Stream':<{width}}{'tokens':>18}{'share':>9}{'passes':>10}"
        for name, passes in plan["passes_by_stream"].items():
            yield f"{name:<{width}}{tokens[name]:>18,}{tokens[name] / plan['tokens']:>9.1%}{passes:>10,.2f}"


def _phases(phases: list[dict[str, Any]]) -> Iterator[str]:
    if phases:
        yield f"\n{'Phase, in steps':<24}{'tokens':>18}{'batch':>9}{'lr ×':>7}"
    for phase in phases:
        steps = f"{phase['first_step']:,} to {phase['last_step']:,}"
        shares = "".join(f"  {name} {share:.1%}" for name, share in phase["streams"].items())
        figures = f"{phase['tokens']:>18,}{phase['global_train_batch_size']:>9,}{phase['lr_scale']:>7.3g}"
        yield f"{steps:<24}{figures}{shares}"


def _memory(memory: dict[str, Any]) -> str:
    total, state, activations = (f"{memory[key] / GIB:,.2f}" for key in ("total", "state", "activations"))
    capacity = f" of {memory['capacity'] / GIB:,.0f}" if memory["capacity"] else ""
    text = f"{total}{capacity} GiB a device: "
    text += f"{state} for weights, gradients and optimizer, {activations} for activations"
    if memory["fits"] is False:
        text += (
            f"\n{'':<12}That may not fit. Try a smaller microbatch, fsdp_config.activation_checkpointing=true, "
            "or FULL_SHARD on more ranks."
        )
    return text
