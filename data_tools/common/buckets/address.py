"""What a URL names: a provider, a bucket and a key."""

import os
import posixpath
import re
from dataclasses import dataclass

from data_tools.common.errors import InputError

SCHEMES = ("s3", "gs", "azure", "oci")
_AZURE_HOST = re.compile(r"(?:([^@]+)@)?(\w+)\.(?:blob|dfs)\.([\w.]+)")


@dataclass(frozen=True)
class Address:
    scheme: str
    bucket: str
    path: str  # as it was written
    account: str = ""  # Azure's host, or OCI's namespace

    @classmethod
    def parse(cls, url: str) -> "Address":
        """No message repeats the URL, since one that is refused may hold a secret."""
        scheme, _, rest = url.partition("://")
        scheme = "azure" if scheme.lower() == "azure-dl" else scheme.lower()
        if scheme not in SCHEMES:
            kind = f"{scheme}://" if re.fullmatch(r"[a-z0-9+-]{1,16}", scheme) else "That URL"
            schemes = ", ".join(f"{known}://" for known in SCHEMES)
            raise InputError(f"{kind} is not a kind of storage we can use. Give a folder, or {schemes}.")
        host, _, path = rest.lstrip("/").partition("/")
        may_hold_at = scheme == "oci" or (scheme == "azure" and _AZURE_HOST.fullmatch(host))
        if ":" in host or "?" in rest or ("@" in host and not may_hold_at):
            raise InputError(
                f"A {scheme}:// URL holds a password, token, port or query. Write {scheme}://BUCKET/PREFIX, "
                "and give credentials and the endpoint (S3_ENDPOINT_URL) in the environment."
            )
        bucket, _, account = host.partition("@")
        if scheme == "azure":
            bucket, path, account = _split_azure(host, path)
        if not bucket:
            raise InputError(f"A {scheme}:// URL names no bucket. Write {scheme}://BUCKET/PREFIX.")
        return cls(scheme, bucket, path.rstrip("/"), account)

    @property
    def key(self) -> str:
        """The path without doubled slashes, `.` and `..`, as on a disk."""
        return posixpath.normpath(f"/{self.path}").lstrip("/")

    @property
    def place(self) -> str:
        # OCI's namespace is left out, as only a request could tell whether it is the default one.
        account = self.account if self.scheme == "azure" else ""
        return f"{self.scheme}://" + "/".join(part for part in (account, self.bucket, self.key) if part)


def azure_connection() -> dict[str, str]:
    """The fields of the connection string in the environment, by their names in lower case."""
    fields = (field.partition("=") for field in os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "").split(";"))
    return {name.strip().lower(): value for name, _, value in fields if value}


def azure_account() -> str:
    """The account that the environment names, or an empty string."""
    return _own_azure_account() or os.environ.get("AZURE_ACCOUNT_NAME", "")


def _own_azure_account() -> str:
    return azure_connection().get("accountname") or os.environ.get("AZURE_STORAGE_ACCOUNT_NAME", "")


def _split_azure(host: str, path: str) -> tuple[str, str, str]:
    """The container, the path in it and the account's host. streaming puts the account first, and Composer does not."""
    container, account, domain = host, azure_account(), "core.windows.net"
    if match := _AZURE_HOST.fullmatch(host.lower()):
        container, account, domain = match.groups("")
    elif "." in host or (host == account and not _own_azure_account()):  # no container has a dot in its name
        container, account = "", host.partition(".")[0].lower()
    if not container:
        container, _, path = path.lstrip("/").partition("/")
    return container, path, account and f"{account}.blob.{domain}"
