"""Amazon S3, and every store that speaks its protocol."""

import os
from functools import cache
from typing import Any

import botocore.session
from botocore import UNSIGNED, exceptions
from botocore.config import Config
from botocore.loaders import create_loader

from data_tools.common.buckets.address import Address
from data_tools.common.buckets.bucket import (
    CONNECTIONS,
    WRITE_ID,
    Bucket,
    Conflict,
    Denied,
    Expired,
    NoBucket,
    Outage,
    RequestError,
    Status,
    Unsupported,
    Write,
    content_md5,
    error_for,
)

_BY_CODE: dict[str, type[Exception]] = {
    "NoSuchBucket": NoBucket,
    "ConditionalRequestConflict": Conflict,
    "NotImplemented": Unsupported,
    # The answer to a HEAD has no body, so there an expired token is a bare 400.
    **dict.fromkeys(["ExpiredToken", "TokenRefreshRequired", "400"], Expired),
    **dict.fromkeys(["InvalidToken", "InvalidTokenId"], Denied),
    # These come with a status of 400, or even of 200.
    **dict.fromkeys(["RequestTimeout", "IncompleteBody", "BadDigest", "InternalError", "SlowDown"], Outage),
}
_shared_loader = cache(create_loader)  # it holds the description of the API, which is slow to read


class S3(Bucket):
    def __init__(self, address: Address, timeout: float) -> None:
        super().__init__(address, timeout)
        session = botocore.session.Session()  # a new one reads the credentials anew
        session.register_component("data_loader", _shared_loader())
        options = self._client_options()
        is_anonymous = "aws_access_key_id" not in options and session.get_credentials() is None
        config = Config(
            connect_timeout=timeout,
            read_timeout=timeout,
            retries={"total_max_attempts": 1},
            max_pool_connections=CONNECTIONS,
            # Many other stores refuse the newer checksums. All of them take Content-MD5.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            **({"signature_version": UNSIGNED} if is_anonymous else {}),
        )
        self._client = session.create_client("s3", config=config, **options)
        self._bucket = {"Bucket": self.name}
        if self.name in map(str.strip, os.environ.get("MOSAICML_STREAMING_AWS_REQUESTER_PAYS", "").split(",")):
            self._bucket["RequestPayer"] = "requester"

    def _client_options(self) -> dict[str, Any]:
        # Streaming and Composer read S3_ENDPOINT_URL; without it, botocore reads AWS_ENDPOINT_URL itself.
        return {"endpoint_url": os.environ.get("S3_ENDPOINT_URL") or None}

    @staticmethod
    def explain(error: Exception) -> Exception:
        if isinstance(error, exceptions.ClientError):
            code, message = (error.response.get("Error", {}).get(name, "") for name in ("Code", "Message"))
            cause = message if code in message else f"{code}: {message}"
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
            return _BY_CODE[code](cause) if code in _BY_CODE else error_for(status, cause)
        if isinstance(
            error, exceptions.CredentialRetrievalError | exceptions.SSOError | exceptions.TokenRetrievalError
        ):
            return Expired(error)
        if isinstance(error, exceptions.ProfileNotFound) or "Credentials" in type(error).__name__:
            return Denied(error)
        if isinstance(error, exceptions.ParamValidationError | ValueError):  # a bucket's name, or the endpoint
            return RequestError(" ".join(str(error).splitlines()[:2]).partition(": Bucket name must")[0])
        return Outage(error)

    def status(self, key: str) -> Status:
        answer = self._client.head_object(**self._bucket, Key=key)
        metadata = {name.lower(): value for name, value in answer["Metadata"].items()}
        return Status(answer["ETag"], answer["ContentLength"], metadata.get(WRITE_ID))

    def get(self, key: str, start: int, length: int) -> tuple[bytes, str]:
        answer = self._client.get_object(**self._bucket, Key=key, Range=f"bytes={start}-{start + length - 1}")
        return answer["Body"].read(), answer["ETag"]

    def page(self, prefix: str, token: str | None) -> tuple[dict[str, Status], str | None]:
        after = {"ContinuationToken": token} if token else {}
        answer = self._client.list_objects_v2(**self._bucket, Prefix=prefix, **after)
        objects = {entry["Key"]: Status(entry.get("ETag", ""), entry["Size"]) for entry in answer.get("Contents", [])}
        return objects, answer.get("NextContinuationToken")

    def delete(self, key: str) -> None:
        self._client.delete_object(**self._bucket, Key=key)

    def put(self, write: Write, data: bytes) -> None:
        condition = self._condition(write)
        if write.is_conditional and write.version:  # MinIO lets If-Match pass where there is no object
            self._check(write)
        body = {"Body": data, "ContentMD5": content_md5(data)}
        self._client.put_object(**self._bucket, Key=write.key, Metadata={WRITE_ID: write.id}, **body, **condition)

    def begin(self, write: Write) -> str:
        answer = self._client.create_multipart_upload(**self._bucket, Key=write.key, Metadata={WRITE_ID: write.id})
        return answer["UploadId"]

    def put_part(self, write: Write, upload: str, number: int, start: int, data: bytes) -> Any:
        body = {"Body": data, "ContentMD5": content_md5(data)}
        answer = self._client.upload_part(**self._bucket, Key=write.key, UploadId=upload, PartNumber=number, **body)
        return {"PartNumber": number, "ETag": answer["ETag"]}

    def finish(self, write: Write, upload: str, parts: list[Any]) -> None:
        if condition := self._condition(write):  # some stores ignore it on this request
            self._check(write)
        self._client.complete_multipart_upload(
            **self._bucket, Key=write.key, UploadId=upload, MultipartUpload={"Parts": parts}, **condition
        )

    def abort(self, write: Write, upload: str) -> None:
        self._client.abort_multipart_upload(**self._bucket, Key=write.key, UploadId=upload)

    def _condition(self, write: Write) -> dict[str, str]:
        return write.condition("IfMatch", "IfNoneMatch")

    def _check(self, write: Write) -> None:
        try:
            version = self.status(write.key).version
        except exceptions.ClientError as error:
            if not isinstance(self.explain(error), FileNotFoundError):
                raise
            version = None
        if version != write.version:
            raise Conflict("the object has changed")


class GcsByHmac(S3):
    """Google Cloud Storage with streaming's GCS_KEY and GCS_SECRET, which only its S3 protocol accepts."""

    def _client_options(self) -> dict[str, Any]:
        return {
            "endpoint_url": os.environ.get("STORAGE_EMULATOR_HOST") or "https://storage.googleapis.com",
            "region_name": "auto",
            "aws_access_key_id": os.environ["GCS_KEY"],
            "aws_secret_access_key": os.environ["GCS_SECRET"],
        }

    def _condition(self, write: Write) -> dict[str, str]:
        if write.is_conditional:
            raise Unsupported("Google's S3 protocol has none")
        return {}
