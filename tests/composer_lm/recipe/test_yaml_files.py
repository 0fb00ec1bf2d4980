from pathlib import Path

import pytest

from composer_lm.recipe.loading import load_recipe

SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "no-break spaces": lambda text: text.replace(" ", "\N{NO-BREAK SPACE}").encode(),
    "document marker": lambda text: f"---\n{text}".encode(),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_recipe_is_the_same_however_it_was_saved(base, how):
    expected = load_recipe("base.yaml").model_dump()
    Path("base.yaml").write_bytes(SAVED[how](base))
    assert load_recipe("base.yaml").model_dump() == expected


@pytest.mark.parametrize(
    ("content", "place", "told"),
    [
        (b"model:\n\tname: gpt", ":2: ", "Replace the tabs"),
        (b"seed: 1\nrun_name: a\nseed: 2", ":3: ", "duplicate key seed"),
        (b"model:\n  name: gpt\n n_layers: 2", ":3: ", "indentation"),
        (b"model: {name: gpt\nseed: 1", ":2: ", "from line 1"),
        (b"model: {name: ${variables.name}}", ":1: ", "quote an interpolation"),
        (b"seed: 1\nrun_name: caf\xe9", ":2: ", "Save the file as UTF-8"),
        (b"seed: !!python/name:os.getcwd", ":1: ", "not valid YAML"),
        (b"seed: !!int many", " ", "cannot be read"),
        (b"seed: &loop [*loop]", ": seed", "levels of nesting"),
        (b"", " ", "no `key: value` lines"),
        (b"- seed", " ", "no `key: value` lines"),
    ],
)
def test_a_malformed_file_is_told_with_its_line_and_its_mend(refusal, content, place, told):
    Path("bad.yaml").write_bytes(content)
    message = refusal("bad.yaml")
    assert message.startswith(f"bad.yaml{place}")
    assert told in message


@pytest.mark.parametrize("path", ["missing.yaml", "."])
def test_a_path_that_is_no_file_is_refused(refusal, path):
    assert refusal(path).startswith(f"Cannot read {path}")
