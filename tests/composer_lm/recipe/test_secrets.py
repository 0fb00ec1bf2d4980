import pytest

from composer_lm.recipe.changes import changes
from data_tools.common.secrets import HIDDEN, without_secrets


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ({"neptune": {"api_token": "abc"}}, {"neptune": {"api_token": HIDDEN}}),
        ({"password": 1234}, {"password": HIDDEN}),
        ({"credentials": {"key": "abc"}}, {"credentials": HIDDEN}),
        (["https://me:p@ss@host/a"], [f"https://{HIDDEN}@host/a"]),
        ("https://host/a?sig=abc&se=1", f"https://host/a?sig={HIDDEN}&se=1"),
    ],
)
def test_secrets_are_hidden(given, kept):
    assert without_secrets(given) == kept


def test_what_only_resembles_a_secret_is_kept():
    recipe = {
        "eos_token": "</s>",
        "tokenizer": "gpt2",
        "api_key": None,
        "token": True,
        "remote": "abfs://box@account/a",
    }
    assert without_secrets(recipe) == recipe


@pytest.mark.parametrize("name", ["WANDB_API_KEY", "TRACKER_TOKEN"])
def test_a_secret_from_the_environment_is_hidden_wherever_it_lands(monkeypatch, name):
    monkeypatch.setenv(name, "made-up-for-this-test")
    assert without_secrets({"note": "with made-up-for-this-test"}) == {"note": f"with {HIDDEN}"}


def test_a_message_does_not_quote_a_secret(refusal):
    assert "hunter2" not in refusal("base.yaml", "loggers=[{api_key: hunter2}]")


@pytest.mark.parametrize("saved", ["db://me:a/b@host/x", f"db://{HIDDEN}@b/c@host/x", f"db://{HIDDEN}@host/x"])
def test_a_saved_recipe_that_hid_less_is_no_change(saved):
    assert not changes({"uris": [saved]}, {"uris": ["db://me:a@b/c@host/x"]})
    (change,) = changes({"uris": [saved]}, {"uris": ["db://me:a@b/c@other/x"]})
    assert "me:a" not in str(change)


def test_a_value_that_is_not_yaml_is_not_quoted_under_a_secret_key(refusal):
    assert "hunter2" not in refusal("base.yaml", "loggers.mine.api_key=[hunter2")
