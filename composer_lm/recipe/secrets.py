"""What a saved recipe hides. The converter's messages hide the same, so the code lies below both."""

from data_tools.common.secrets import HIDDEN, without_secrets

__all__ = ["HIDDEN", "without_secrets"]
