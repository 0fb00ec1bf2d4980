import logging
import string
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_tools.common.console import Parser, exit_status, print_traceback, show_notes
from data_tools.common.errors import InputError
from data_tools.common.secrets import HIDDEN, could_be, without_secrets

PLAIN = string.ascii_letters + string.digits + "+-_.=%!*"
URL = "s3://KEY:hun/ter2@bucket/run"
SCHEMES = st.sampled_from(["s3", "https", "postgresql+psycopg", "gs"])
SENTENCES = st.sampled_from(["{}", "Cannot read {}: no.", "uri={} and oci://bucket@namespace/a", "['{}', 'b']"])


@given(SCHEMES, st.text(PLAIN + "@"), st.text(PLAIN + "/@:?#&").filter(lambda text: "://" not in f":{text}"), SENTENCES)
def test_nothing_is_left_of_a_user_and_password(scheme, user, password, sentence):
    text = sentence.format(f"{scheme}://{user}:{password}@host:80/path")
    hidden = without_secrets(text)
    assert hidden == sentence.format(f"{scheme}://{HIDDEN}@host:80/path") == without_secrets(hidden)
    assert could_be(hidden, text)


@given(SCHEMES, st.text(PLAIN, min_size=1), SENTENCES)
def test_nothing_is_left_of_a_token(scheme, token, sentence):
    assert without_secrets(sentence.format(f"{scheme}://{token}@host/a")) == sentence.format(
        f"{scheme}://{HIDDEN}@host/a"
    )


@given(
    st.sampled_from(["password", "PWD", "client_secret", "api-key", "X-Amz-Signature"]),
    st.text(PLAIN + "/@", min_size=1),
)
def test_nothing_is_left_of_a_password_in_a_query(name, password):
    assert without_secrets(f"db://host/a?{name}={password}&b=1") == f"db://host/a?{name}={HIDDEN}&b=1"


@pytest.mark.parametrize(
    "text",
    [
        "oci://bucket@namespace/a:b@c",
        "azure://container@account.blob.core.windows.net/a",
        "container@account",
        "s3://bucket/model@2/step:3",
        "http://127.0.0.1:5000/a, then oci://bucket@namespace",
        "Add variables.password=VALUE.",
    ],
)
def test_what_only_resembles_a_secret_is_kept(text):
    assert without_secrets(text) == text


def test_the_console_shows_no_secret(capsys, monkeypatch):
    def fail():
        raise InputError(f"Cannot read {URL}, nor {Path(URL)}")

    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    show_notes()
    assert exit_status(fail) == 2
    logging.getLogger("data_tools").warning(URL)
    print_traceback(ValueError(URL))
    sys.excepthook(ValueError, ValueError(URL), None)
    with pytest.raises(SystemExit):
        Parser().parse_args([URL])
    shown = capsys.readouterr().err
    assert shown.count(f"{HIDDEN}@bucket/run") == 6 and "ter2" not in shown
