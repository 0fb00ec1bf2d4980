import errno
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from data_tools.common.buckets import transfers
from data_tools.common.errors import InputError
from data_tools.common.storage import StorageError, Store
from tests.loopback import free_port


def test_files_come_back_as_written(store, tmp_path):
    (tmp_path / "up").write_bytes(b"12345")
    (store / "a/one").write(b"abc")
    (store / "a/two").upload(tmp_path / "up")
    (store / "ab").write(b"")
    (store / "a/two").download(tmp_path / "down/two")
    assert (store / "a/one").read() == b"abc"
    assert (tmp_path / "down/two").read_bytes() == b"12345"
    assert store.files() == {"a/one": 3, "a/two": 5, "ab": 0}
    assert (store / "a").files() == {"one": 3, "two": 5}
    assert store.versions()["ab"] == (store / "ab").version()


def test_removing_a_folder_spares_names_that_only_begin_alike(store):
    for name in ("ba1/x", "ba10/x"):
        (store / name).write(b"x")
    (store / "ba1").remove_folder()
    assert list(store.files()) == ["ba10/x"]


def test_what_is_absent_is_not_found(store, tmp_path):
    assert store.files() == {}
    with pytest.raises(FileNotFoundError):
        (store / "absent").read()
    with pytest.raises(FileNotFoundError):
        (store / "absent").download(tmp_path / "down/absent")
    assert list((tmp_path / "down").iterdir()) == []


def test_a_missing_bucket_is_named(s3):
    with pytest.raises(InputError, match="Create the bucket"):
        Store("s3://no-such-bucket/x").check_writable()


@pytest.mark.parametrize(
    ("file", "folder"),
    [("a", "."), ("a/b", "a"), ("/a", "/"), ("s3://bucket/a", "s3://bucket"), ("gs://b/c/d", "gs://b/c")],
)
def test_the_folder_of_a_file(file, folder):
    assert Store(file).parent == Store(folder)


def test_a_refused_connection_is_not_an_empty_folder(monkeypatch):
    monkeypatch.setenv("S3_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(StorageError, match="Cannot list s3://bucket/x"):
        Store("s3://bucket/x", patience=0).files()


def test_empty_and_large_files_come_back_whole(store, tmp_path):
    for size in (0, transfers.PART_BYTES, 2 * transfers.PART_BYTES + 1):
        (tmp_path / "up").write_bytes(data := random.Random(size).randbytes(size))
        assert (store / str(size)).upload_if(tmp_path / "up", None)
        (store / str(size)).download(tmp_path / "down")
        assert (tmp_path / "down").read_bytes() == data


@pytest.mark.parametrize("is_large", [False, True])
def test_a_conditional_write_replaces_only_the_version_that_it_names(store, is_large):
    file, tail = store / "file", b"." * (transfers.PART_BYTES if is_large else 0)
    assert file.version() is None
    assert file.write_if(b"1" + tail, None)
    first = file.version()
    assert not file.write_if(b"2" + tail, None)
    assert file.write_if(b"3" + tail, first)
    assert not file.write_if(b"4" + tail, first)
    assert file.read() == b"3" + tail
    last = file.version()
    file.remove()
    assert not file.write_if(b"5" + tail, last)
    assert store.files() == {}


@pytest.mark.parametrize(("kind", "has_links"), [("disk", True), ("disk", False), ("s3", True)])
def test_of_writers_that_race_one_wins(store, has_links, monkeypatch):
    def refuse(*paths):
        raise OSError(errno.EPERM, "no hard links")

    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    file = store / "file"
    with ThreadPoolExecutor(8) as threads:
        for turn in range(4):
            contents = [f"{turn} {writer}".encode() for writer in range(8)]
            wins = list(threads.map(file.write_if, contents, [file.version()] * 8))
            assert wins.count(True) == 1 and file.read() == contents[wins.index(True)]
    assert list(store.files()) == ["file"]


@pytest.mark.parametrize("kind", ["s3", "gs", "azure", "oci"])
def test_a_denial_is_not_retried_as_an_outage(store, front, clock):
    front.rule = lambda method, path: 403
    file = store.patient() / "file"
    for action in (file.read, file.version, file.files, file.remove, lambda: file.write(b"x")):
        with pytest.raises(InputError, match="access is denied"):
            action()
    assert clock.now < 5


@pytest.mark.parametrize("kind", ["s3"])
def test_folder_markers_are_not_files(store):
    import boto3

    key = store.url.removeprefix("s3://bucket/")
    for marker in ("/", "/empty/", "/hadoop_$folder$"):
        boto3.client("s3").put_object(Bucket="bucket", Key=key + marker)
    assert store.files() == {}


@pytest.mark.parametrize("kind", ["oci"])
def test_oci_takes_a_namespace_and_a_hidden_bucket_is_not_empty(store):
    (store / "file").write(b"x")
    assert Store(store.url.replace("bucket", "bucket@space")).files() == {"file": 1}
    with pytest.raises(InputError, match="BucketNotFound"):
        Store("oci://hidden/x").files()


@pytest.mark.parametrize("kind", ["oci"])
def test_keys_that_were_stored_with_doubled_slashes_are_still_found(store):
    store._request("write", lambda bucket: bucket._client.put_object("space", "bucket", "old//run/file", b"x"))
    old = Store("oci://bucket/old//run")
    assert old.files() == {"file": 1} and (old / "file").read() == b"x"
    old.remove_folder()
    assert Store("oci://bucket/old").files() == {}


@pytest.mark.parametrize("kind", ["s3"])
def test_spellings_of_a_url_reach_one_file(store):
    Store(store.url.replace("s3://bucket/", "S3://bucket//./") + "//a/").write(b"x")
    assert (store / "a").read() == b"x"
    assert Store(f"{store}//./").files() == {"a": 1}


def test_a_location_has_one_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "link").symlink_to("ck")
    azure = "azure://account.blob.core.windows.net/box/ck"
    groups = [
        ["ck", "./ck", "ck/", "~/ck", "link", f"{tmp_path}//x/../ck"],
        ["s3://b/ck", "s3://b/ck/", "S3://b//ck//", "s3://b/./ck"],
        ["s3://b/CK"],
        ["gs://b/ck"],
        ["oci://b/ck", "oci://b@space/ck"],
        [azure, "azure://box/ck", "azure-dl://box/ck", "azure://box@account.dfs.core.windows.net/ck"],
        [azure.replace("account", "other")],
    ]
    places = [{Store(spelling).place for spelling in group} for group in groups]
    assert [len(place) for place in places] == [1] * len(groups) and len(set.union(*places)) == len(groups)
    assert Store("S3://b//ck/a").is_in(Store("s3://b/ck/")) and not Store("s3://b/ck2").is_in(Store("s3://b/ck"))


@pytest.mark.parametrize(
    "url",
    [
        "ftp://127.0.0.1/x",
        "s3://key:hunter2@bucket/x",
        "s3://key:abc/hunter2@bucket/x",
        "s3://key:[hunter2@bucket/x",
        "s3://hunter2@bucket/x",
        "azure://hunter2@box/x",
        "oci://key:hunter2@bucket@space/x",
        "gs://bucket/x#?password=hunter2",
        "https://hunter2@127.0.0.1/x",
        "key:hunter2@s3://bucket",
        "s3://",
    ],
)
def test_unusable_urls_are_refused_without_echoing_secrets(url):
    with pytest.raises(InputError) as refusal:
        Store(url)
    assert "hunter2" not in str(refusal.value)


def test_a_secret_in_the_endpoint_is_not_shown(monkeypatch, caplog):
    monkeypatch.setenv("S3_ENDPOINT_URL", f"http://key:hunter2@127.0.0.1:{free_port()}")
    with pytest.raises(StorageError) as failure:
        Store("s3://bucket/x").read()
    assert "hunter2" not in f"{failure.value}{caplog.text}"
