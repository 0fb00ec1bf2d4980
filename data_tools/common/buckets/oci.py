"""Oracle Cloud's object storage."""

import os
from pathlib import Path
from typing import Any

import oci
from oci.object_storage import ObjectStorageClient, models

from data_tools.common.buckets.address import Address
from data_tools.common.buckets.bucket import (
    WRITE_ID,
    Bucket,
    Conflict,
    Denied,
    Outage,
    Status,
    Write,
    content_md5,
    error_for,
)
from data_tools.common.errors import InputError, did_you_mean

_BY_CODE: dict[str, type[Exception]] = {
    # OCI gives this 404 for a bucket that we may not see as well, and that must not pass for an empty one.
    "BucketNotFound": Denied,
    "IfMatchFailed": Conflict,
    "IfNoneMatchFailed": Conflict,
}
_SIGNERS = {
    "resource_principal": "get_resource_principals_signer",
    "instance_principal": "InstancePrincipalsSecurityTokenSigner",
    "oke_principal": "get_oke_workload_identity_resource_principal_signer",
}


class Oci(Bucket):
    def __init__(self, address: Address, timeout: float) -> None:
        super().__init__(address, timeout)
        self._client = ObjectStorageClient(
            **_identity(),
            service_endpoint=os.environ.get("OCI_ENDPOINT_URL") or None,
            timeout=(timeout, timeout),
            retry_strategy=oci.retry.NoneRetryStrategy(),
            circuit_breaker_strategy=oci.circuit_breaker.NoCircuitBreakerStrategy(),
        )
        self._bucket = (address.account or self._client.get_namespace().data, self.name)

    @staticmethod
    def explain(error: Exception) -> Exception:
        if isinstance(error, oci.exceptions.ServiceError):
            cause = f"{error.code or error.status}: {error.message}"
            return _BY_CODE[error.code](cause) if error.code in _BY_CODE else error_for(error.status, cause)
        is_about_keys = isinstance(error, oci.exceptions.ClientError | FileNotFoundError)
        return Denied(error) if is_about_keys else Outage(error)

    def status(self, key: str) -> Status:
        headers = self._client.head_object(*self._bucket, key).headers
        return Status(headers["etag"], int(headers["content-length"]), headers.get(f"opc-meta-{WRITE_ID}"))

    def get(self, key: str, start: int, length: int) -> tuple[bytes, str]:
        answer = self._client.get_object(*self._bucket, key, range=f"bytes={start}-{start + length - 1}")
        data = answer.data.raw.read(decode_content=False)
        if len(data) != int(answer.headers.get("content-length", len(data))):
            raise Outage("the connection was cut")
        return data, answer.headers["etag"]

    def page(self, prefix: str, token: str | None) -> tuple[dict[str, Status], str | None]:
        listing = self._client.list_objects(*self._bucket, prefix=prefix, start=token, fields="name,size,etag").data
        return {entry.name: Status(entry.etag, entry.size) for entry in listing.objects}, listing.next_start_with

    def delete(self, key: str) -> None:
        self._client.delete_object(*self._bucket, key)

    def put(self, write: Write, data: bytes) -> None:
        options = {"content_md5": content_md5(data), "opc_meta": {WRITE_ID: write.id}}
        self._client.put_object(*self._bucket, write.key, data, **options, **_condition(write))

    def begin(self, write: Write) -> str:
        details = models.CreateMultipartUploadDetails(object=write.key, metadata={f"opc-meta-{WRITE_ID}": write.id})
        return self._client.create_multipart_upload(*self._bucket, details).data.upload_id

    def put_part(self, write: Write, upload: str, number: int, start: int, data: bytes) -> Any:
        answer = self._client.upload_part(*self._bucket, write.key, upload, number, data, content_md5=content_md5(data))
        return models.CommitMultipartUploadPartDetails(part_num=number, etag=answer.headers["etag"])

    def finish(self, write: Write, upload: str, parts: list[Any]) -> None:
        details = models.CommitMultipartUploadDetails(parts_to_commit=parts)
        self._client.commit_multipart_upload(*self._bucket, write.key, upload, details, **_condition(write))

    def abort(self, write: Write, upload: str) -> None:
        self._client.abort_multipart_upload(*self._bucket, write.key, upload)


def _condition(write: Write) -> dict[str, str]:
    return write.condition("if_match", "if_none_match")


def _identity() -> dict[str, Any]:
    """The configuration file if there is one, as in streaming, or else the identity of the job or the machine."""
    get = os.environ.get
    file = get("OCIFS_CONFIG_LOCATION") or get("OCI_CONFIG_FILE") or oci.config.DEFAULT_LOCATION
    principal = "resource_principal" if get("OCI_RESOURCE_PRINCIPAL_VERSION") else "instance_principal"
    kind = get("OCIFS_IAM_TYPE") or ("api_key" if Path(file).expanduser().exists() else principal)
    if kind == "api_key":
        return {"config": oci.config.from_file(file, get("OCIFS_CONFIG_PROFILE") or oci.config.DEFAULT_PROFILE)}
    if kind not in _SIGNERS:
        raise InputError(f"OCIFS_IAM_TYPE cannot be '{kind}'. {did_you_mean(kind, ['api_key', *_SIGNERS])}")
    return {"config": {}, "signer": getattr(oci.auth.signers, _SIGNERS[kind])()}
