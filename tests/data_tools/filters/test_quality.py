import random
from collections import Counter

import pytest

from data_tools.common.errors import InputError
from data_tools.filters.quality import FILTERS, Dropped, Repetition
from data_tools.filters.specs import parse_filter
from data_tools.filters.words import count_sentences, words_of
from tests.data_tools.converting import prose

GOOD = prose(1, 200)
WORDS = GOOD.replace(".", "").split()


def verdict(spec, text):
    try:
        return parse_filter(spec).apply(text) == text or "changed"
    except Dropped as dropped:
        return dropped.args[0]


@pytest.mark.parametrize("name", FILTERS)
def test_prose_is_kept_and_white_space_is_not_an_error(name):
    assert verdict(name, GOOD) is True
    assert verdict(name, " \n") in (True, "min_words", "min_sentences", "min_punctuated_lines")


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("gopher", " , ".join(WORDS[:49]), "min_words"),
        ("gopher", "the and " * 50_001, "max_words"),
        ("gopher", "to be " * 30, "min_word_length"),
        ("gopher", "extraordinarily " * 50, "max_word_length"),
        ("gopher", GOOD + " #tag" * 30, "max_hashes"),
        ("gopher", GOOD + " well... so" * 40, "max_ellipses"),
        ("gopher", "- " + GOOD.replace("\n", "\n • "), "max_bullet_lines"),
        ("gopher", GOOD.replace("\n", "…\n", 4), "max_ellipsis_lines"),
        ("gopher", GOOD + " 1234" * 40, "min_alphabetic_words"),
        ("gopher", "Der Hund und die Katze gehen heim " * 10, "min_stop_words"),
        ("repetition", "\n\n".join([GOOD, "a", "a", "a"]), "max_repeated_paragraphs"),
        ("repetition", "\n\n".join([GOOD, "a", "b", GOOD]), "max_repeated_paragraph_characters"),
        ("repetition", GOOD + "\nmenu" * 7, "max_repeated_lines"),
        ("repetition", GOOD + f"\n{'x' * 500}" * 2, "max_repeated_line_characters"),
        ("repetition", GOOD + " buy now" * 50, "max_top_2_gram"),
        ("repetition", " ".join(WORDS + WORDS[:80]), "max_repeated_5_grams"),
        ("c4", "\n".join(GOOD.splitlines()[:2]), "min_sentences"),
        ("c4", GOOD + "\nIt is Lorem Ipsum here.", "max_lorem_ipsum"),
        ("c4", GOOD + "\nThe set {a} is small.", "max_curly_brackets"),
        ("fineweb", GOOD.replace(".", ""), "min_punctuated_lines"),
        ("fineweb", GOOD + "".join(f"\nItem {n}." for n in range(21)), "max_short_lines"),
        ("fineweb", GOOD + "\nShare this with a friend." * 2, "max_repeated_line_characters"),
        ("fineweb", GOOD.replace("\n", "\n" * 9), "max_line_breaks"),
    ],
    ids=lambda value: value[:25],
)
def test_each_threshold_drops_what_it_names_until_it_is_off(name, text, reason):
    assert verdict(name, text) == reason
    assert verdict(f"{name}:{reason}=off", text) != reason


def test_a_threshold_is_inclusive_and_can_be_set():
    text = " ".join(WORDS[:50])
    assert (verdict("gopher", text), verdict("gopher:min_words=51", text)) == (True, "min_words")
    assert verdict("Gopher: min-words = 5, stop_words=der+und", "Hier sind der Hund und Katze") is True


def test_c4_removes_the_lines_that_are_no_sentences():
    junk = ["Home | About", "Too short.", "And so on...", "Please enable JavaScript {now}.", "This site uses cookies."]
    text = "\n".join([*junk, f"A word {'x' * 1001}.", GOOD.replace(".", ".[12]", 2)])
    assert parse_filter("c4").apply(text) == GOOD


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('"Don\'t (e.g. now)," she said...', '" Do n\'t ( e.g. now ) , " she said ...'),
        ("A well-known 3.5% rise: $20, 1-2 km/hour.", "A well - known 3.5 % rise : $ 20 , 1 - 2 km / hour ."),
        ("See https://example.org/a-b. It's os.path", "See https://example.org/a-b . It 's os.path"),
    ],
)
def test_words_are_cut_as_spacy_does(text, words):
    assert words_of(text) == words.split()


def test_sentences_end_at_marks_and_not_at_abbreviations():
    assert count_sentences('Mr. Smith left, e.g. at 3.5 p.m. today. "Why?!" He knows.') == 3


@pytest.mark.parametrize("seed", range(20))
def test_repeated_grams_are_those_of_a_plain_count(seed, monkeypatch):
    draw, shares = random.Random(seed), {}
    text = " ".join(words := draw.choices(["a", "bb", "ccc"][: 2 + seed % 2], k=draw.randint(4, 150)))
    monkeypatch.setattr(Repetition, "_require", lambda _, name, value: shares.update({name: value}))
    Repetition()(text)
    for n in (2, 3, 4):
        [(gram, count)] = Counter(" ".join(words[i : i + n]) for i in range(len(words) - n + 1)).most_common(1)
        assert shares[f"max_top_{n}_gram"] == count * len(gram) / len(text)
    for n in range(5, 11):
        seen, start, characters = set(), 0, 0
        while len(gram := tuple(words[start : start + n])) == n:
            characters, start = (
                (characters + len("".join(gram)), start + n) if gram in seen else (characters, start + 1)
            )
            seen.add(gram)
        assert shares[f"max_repeated_{n}_grams"] == characters / len(text)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("gofer", "Did you mean 'gopher'"),
        ("gopher:min_word=3", "Did you mean 'min_words'"),
        ("gopher:min_words", "min_words=50"),
        ("gopher:min_words=nan", "no threshold"),
        ("gopher:max_bullet_lines=90", "as 0.3"),
        ("absent.py", "Cannot read the filter"),
    ],
)
def test_a_wrong_filter_is_refused_with_the_fix(spec, message):
    with pytest.raises(InputError, match=message):
        parse_filter(spec)
