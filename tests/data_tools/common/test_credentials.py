import json
import shutil

import boto3
import pytest

from data_tools.common.buckets import azure, clients
from data_tools.common.buckets.address import Address
from data_tools.common.buckets.bucket import Denied
from data_tools.common.errors import InputError
from data_tools.common.storage import Store
from tests.loopback import AZURE_KEY, ENVIRONMENT
from tests.proxy import EXPIRED

KEY, SECRET = ENVIRONMENT["AWS_ACCESS_KEY_ID"], ENVIRONMENT["AWS_SECRET_ACCESS_KEY"]


@pytest.fixture
def credentials_file(proxy, tmp_path, monkeypatch):
    """The only place where AWS credentials can be found."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    return tmp_path / "credentials"


@pytest.mark.parametrize(("refusal", "refusals_before_renewal"), [(EXPIRED, 4), (403, 1)])
@pytest.mark.parametrize("action", [Store.files, Store.version])
def test_renewed_credentials_are_picked_up(s3, proxy, credentials_file, action, refusal, refusals_before_renewal):
    profile, refused = "[default]\naws_access_key_id={}\naws_secret_access_key={}\n".format, []
    credentials_file.write_text(profile("stale-key", SECRET))

    def refuse_the_stale_key(method, path):
        if "stale-key" not in proxy.current.headers["Authorization"]:
            return None
        refused.append(path)
        if len(refused) == refusals_before_renewal:
            credentials_file.write_text(profile(KEY, SECRET))
        return refusal

    proxy.rule = refuse_the_stale_key
    assert not action(Store(s3).patient())
    assert len(refused) == refusals_before_renewal


def test_credentials_that_stay_expired_are_the_users_to_fix(s3, proxy):
    proxy.rule = lambda method, path: EXPIRED
    with pytest.raises(InputError, match=r"ExpiredToken.*credentials"):
        Store(s3).files()


def test_a_public_bucket_is_read_without_credentials(credentials_file):
    owner = boto3.client("s3", aws_access_key_id=KEY, aws_secret_access_key=SECRET)
    owner.create_bucket(Bucket="public")
    owner.put_object(Bucket="public", Key="data/file", Body=b"x")
    reading = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"]}
    statement = reading | {"Resource": ["arn:aws:s3:::public", "arn:aws:s3:::public/*"]}
    owner.put_bucket_policy(Bucket="public", Policy=json.dumps({"Version": "2012-10-17", "Statement": [statement]}))
    assert Store("s3://public/data").files() == {"file": 1} and Store("s3://public/data/file").read() == b"x"
    if shutil.which("minio"):  # moto lets anyone write
        with pytest.raises(InputError, match="denied"):
            Store("s3://public/data").check_writable()


def test_streamings_variable_names_who_pays(s3, proxy, monkeypatch):
    monkeypatch.setenv("MOSAICML_STREAMING_AWS_REQUESTER_PAYS", "other, bucket")
    proxy.rule = lambda method, path: None if proxy.current.headers["x-amz-request-payer"] else 403
    Store(s3).check_writable()


def test_streamings_keys_reach_google_by_the_s3_protocol(s3, s3_endpoint, monkeypatch):
    for name, value in {"GCS_KEY": KEY, "GCS_SECRET": SECRET, "STORAGE_EMULATOR_HOST": s3_endpoint}.items():
        monkeypatch.setenv(name, value)
    file = Store(s3.replace("s3://", "gs://"))
    assert file.write_if(b"x", None) and not file.write_if(b"y", None) and Store(s3).read() == b"x"


@pytest.mark.parametrize(
    ("url", "account_variable", "key_variable"),
    [
        ("azure://box/a/b", "AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT_KEY"),
        ("azure://box/a/b", "AZURE_ACCOUNT_NAME", "AZURE_ACCOUNT_ACCESS_KEY"),
        ("azure://account/box/a/b", "AZURE_ACCOUNT_NAME", "AZURE_ACCOUNT_ACCESS_KEY"),
        ("azure://account.blob.core.windows.net/box/a/b", "UNUSED", "AZURE_ACCOUNT_ACCESS_KEY"),
    ],
)
def test_azure_takes_either_form_of_url_and_of_variable(url, account_variable, key_variable, monkeypatch):
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
    monkeypatch.setenv(account_variable, "account")
    monkeypatch.setenv(key_variable, AZURE_KEY)
    address = Address.parse(url)
    container = azure.Azure(address, timeout=1)._container  # it makes no request
    assert (container.url, address.key) == ("https://account.blob.core.windows.net/box", "a/b")
    assert container.credential.account_key == AZURE_KEY


def test_azure_without_an_account_says_how_to_name_one(monkeypatch):
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
    with pytest.raises(InputError, match="AZURE_STORAGE_ACCOUNT_NAME"):
        Store("azure://box/a").files()


@pytest.mark.parametrize(
    ("url", "variable"), [("gs://bucket", "GOOGLE_APPLICATION_CREDENTIALS"), ("oci://bucket@space", "OCI_CONFIG_FILE")]
)
def test_an_absent_file_of_credentials_is_not_an_absent_object(url, variable, tmp_path, monkeypatch):
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(variable, str(tmp_path / "absent"))
    with pytest.raises(Denied):
        clients.ask(Address.parse(url), timeout=1, action=lambda bucket: None)
