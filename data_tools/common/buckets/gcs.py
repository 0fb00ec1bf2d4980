"""Google Cloud Storage. A version is a generation."""

import os
from typing import Any

import google.auth
import requests
from google.api_core.exceptions import GoogleAPICallError, from_http_response
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import DefaultCredentialsError, RefreshError
from google.auth.transport.requests import AuthorizedSession
from google.cloud.storage import Blob, Client

from data_tools.common.buckets.address import Address
from data_tools.common.buckets.bucket import (
    CONNECTIONS,
    WRITE_ID,
    Bucket,
    Denied,
    Expired,
    NoBucket,
    Outage,
    Status,
    Write,
    error_for,
)

_INCOMPLETE = 308


class Gcs(Bucket):
    # Only a resumable upload has a condition and leaves no objects behind when it is killed, and it is one stream.
    takes_parts_in_order = True

    def __init__(self, address: Address, timeout: float) -> None:
        super().__init__(address, timeout)
        credentials = _credentials()
        self._http = AuthorizedSession(credentials)
        for scheme in ("http://", "https://"):
            self._http.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=CONNECTIONS))
        self._bucket = Client(project=None, credentials=credentials, _http=self._http).bucket(self.name)
        self._once = {"timeout": timeout, "retry": None}

    @staticmethod
    def explain(error: Exception) -> Exception:
        if isinstance(error, GoogleAPICallError):
            if error.code == 404 and error.response is not None and "/upload/" in error.response.url:
                return NoBucket("the bucket does not exist")
            return error_for(error.code, error)
        if isinstance(error, DefaultCredentialsError):
            return Denied(error)
        return Expired(error) if isinstance(error, RefreshError) else Outage(error)

    def status(self, key: str) -> Status:
        blob = self._bucket.blob(key)
        blob.reload(**self._once)
        return Status(str(blob.generation), blob.size, (blob.metadata or {}).get(WRITE_ID))

    def get(self, key: str, start: int, length: int) -> tuple[bytes, str]:
        blob = self._bucket.blob(key)
        # Raw, since the store ignores the range of an object that it decompresses.
        data = blob.download_as_bytes(start=start, end=start + length - 1, raw_download=True, **self._once)
        return data, str(blob.generation or self.status(key).version)  # emulators leave it out

    def page(self, prefix: str, token: str | None) -> tuple[dict[str, Status], str | None]:
        listing = self._bucket.list_blobs(prefix=prefix, page_token=token, **self._once)
        objects = {blob.name: Status(str(blob.generation), blob.size) for blob in next(listing.pages)}
        return objects, listing.next_page_token

    def delete(self, key: str) -> None:
        self._bucket.delete_blob(key, **self._once)

    def put(self, write: Write, data: bytes) -> None:
        self._blob(write).upload_from_string(data, "application/octet-stream", **self._options(write))

    def begin(self, write: Write) -> str:
        return self._blob(write).create_resumable_upload_session(size=write.size, checksum=None, **self._options(write))

    def put_part(self, write: Write, upload: str, number: int, start: int, data: bytes) -> Any:
        # The store passes over bytes that it already has, so a part can simply be sent again.
        last = start + len(data) - 1
        headers = {"Content-Range": f"bytes {start}-{last}/{write.size}"}
        answer = self._http.put(upload, data, headers=headers, timeout=self.timeout)
        if answer.status_code >= 400:
            raise from_http_response(answer)
        is_last = last == write.size - 1
        if answer.status_code == _INCOMPLETE and (is_last or answer.headers.get("Range") != f"bytes=0-{last}"):
            raise Outage("only some of a part arrived")

    def finish(self, write: Write, upload: str, parts: list[Any]) -> None:
        """The last part has finished the upload."""

    def abort(self, write: Write, upload: str) -> None:
        self._http.delete(upload, timeout=self.timeout)

    def _blob(self, write: Write) -> Blob:
        blob = self._bucket.blob(write.key)
        blob.metadata = {WRITE_ID: write.id}
        return blob

    def _options(self, write: Write) -> dict[str, Any]:
        return self._once | {"if_generation_match": int(write.version or 0) if write.is_conditional else None}


def _credentials() -> Any:
    if os.environ.get("STORAGE_EMULATOR_HOST"):
        return AnonymousCredentials()
    try:
        return google.auth.default(scopes=Client.SCOPE)[0]
    except DefaultCredentialsError:
        if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
            raise
        return AnonymousCredentials()  # enough for a public bucket
