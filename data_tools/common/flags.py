"""Command-line flags that are declared once, as the fields of a dataclass."""

import argparse
import re
from collections.abc import Collection
from dataclasses import MISSING, field, fields
from fractions import Fraction
from typing import Any

from data_tools.common.errors import InputError, did_you_mean


def flag(metavar: str | None, help: str, default: Any = None, scope: Any = None, **argument: Any) -> Any:
    """A field that is also a flag. `argument` goes to argparse; `scope` is kept in the metadata for the dataclass."""
    argument |= {"action": "store_true"} if default is False else {"metavar": metavar}
    return field(default=default, metadata={"argument": argument | {"help": help}, "scope": scope})


def add_flags(parser: Any, options: Any, only: Collection[str] = ()) -> None:
    """Add to a parser, or to a group of its arguments, each field of the dataclass that `flag` declares."""
    for each in fields(options):
        if (argument := each.metadata.get("argument")) and (each.name in only or not only):
            default = {"required": True} if each.default is MISSING else {"default": each.default}
            parser.add_argument(flag_name(each.name), **argument, **default)


def check_choices(options: Any) -> None:
    """Refuse what argparse would, for a dataclass that is built from keywords."""
    for each in fields(options):
        value, choices = getattr(options, each.name), each.metadata.get("argument", {}).get("choices")
        if choices and value not in (each.default, *choices):
            raise InputError(f"{flag_name(each.name)} {value} is unknown. {did_you_mean(value, choices)}")


def flag_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def count(text: str) -> int:
    """Parse a whole number such as 5000, 5_000, 5e3, 300M or 2.5B."""
    match = re.fullmatch(r"(\d+\.?\d*(?:E\d\d?)?)([KMBT]?)", text.upper().replace("_", ""))
    number = Fraction(match[1]) * 1000 ** ["", *"KMBT"].index(match[2]) if match else None
    if number is None or number.denominator != 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number. Write one like 5000, 300M or 2.5B.")
    return int(number)
