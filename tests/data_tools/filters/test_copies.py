import random

import numpy as np
import pytest
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from data_tools.filters.copies import exact_copies, near_copies
from data_tools.filters.curation import Curation
from data_tools.filters.minhash import BANDS
from tests.data_tools.converting import documents_in, prose, run, write_jsonl


def are_near_copies(texts):
    return near_copies([Curation(minhash_version=1).compare(texts, True)[1].T])


@pytest.mark.parametrize("similarity", [0.3, 0.5, 0.6, 0.7, 0.8, 0.9])
@pytest.mark.parametrize("shingles", [60, 600])
def test_recall_on_planted_pairs_follows_the_minhash_curve(similarity, shingles):
    draw, pairs, texts = random.Random(17), 400, []
    shared = round(2 * shingles * similarity / (1 + similarity))
    for _ in range(pairs):
        words = [f"w{draw.getrandbits(40):x}" for _ in range(2 * shingles + 4)]
        texts += [" ".join(words[: shingles + 4]), " ".join(words[shingles - shared :][: shingles + 4])]
    expected = 1 - (1 - (shared / (2 * shingles - shared)) ** 8) ** 14
    found = are_near_copies(texts)
    assert not found[::2].any()
    assert found[1::2].mean() == pytest.approx(expected, abs=0.005 + 3.5 * (expected * (1 - expected) / pairs) ** 0.5)


@pytest.mark.parametrize(("first", "last", "space"), [(0x4E00, 0x5200, ""), (0xE01, 0xE2E, ""), (0x430, 0x44F, " ")])
def test_near_copies_are_found_in_any_script(first, last, space):
    draw = random.Random(1)
    one, other = ([chr(draw.randint(first, last)) for _ in range(400)] for _ in range(2))
    texts = [one, [*one[:200], chr(first), *one[200:]], other]
    assert are_near_copies([space.join(text) for text in texts]).tolist() == [False, True, False]


def test_case_accents_and_punctuation_do_not_count_even_in_short_texts():
    texts = ["Café au lait!", "CAFE\u0301,  au-lait", "Café au", "lait au café", "🙂", "🙃", "🙂", "काम", "कम"]
    assert np.flatnonzero(are_near_copies(texts)).tolist() == [1, 6]


@pytest.mark.parametrize("seed", range(5))
def test_the_first_of_each_connected_group_stays(seed):
    bands = np.random.default_rng(seed).integers(1500, size=(BANDS, 200)).astype(np.uint64)
    _, groups = connected_components(coo_array((bands[:, :, None] == bands[:, None, :]).any(axis=0)))
    firsts = np.unique(groups, return_index=True)[1]
    assert np.flatnonzero(~near_copies([bands[:, :70], bands[:, 70:]])).tolist() == sorted(firsts)


def test_under_a_budget_no_later_document_changes_a_decision():
    bands = np.random.default_rng(0).integers(1500, size=(BANDS, 200)).astype(np.uint64)
    shares_a_band = np.tril((bands[:, :, None] == bands[:, None, :]).any(axis=0), -1).any(axis=1)
    assert near_copies([bands], through_later=False).tolist() == shares_a_band.tolist() != near_copies([bands]).tolist()


def test_exact_copies_agree_in_both_halves():
    digests = [bytes([a] * 8 + [b] * 8) for a, b in [(1, 2), (1, 3), (2, 2), (1, 2), (1, 3), (1, 2)]]
    assert exact_copies(np.array(digests, "V16")).tolist() == [False] * 3 + [True] * 3


@pytest.mark.usefixtures("small_shards_and_batches")
def test_copies_go_across_inputs_and_held_out_documents_stay(tmp_path, out):
    a, b, c, d = (prose(seed, 300) for seed in range(4))
    (tmp_path / "in").mkdir()
    write_jsonl(tmp_path / "in/1.jsonl", [a, b, c + " More."])
    write_jsonl(tmp_path / "in/2.jsonl", [b, d, "Also: " + a])
    val = str(write_jsonl(tmp_path / "val.jsonl", [c, c + " Again."]))
    manifest = run(tmp_path / "in", out, near_dedup=True, dedup=True, val=[val])
    assert (documents_in(out, "train"), len(documents_in(out, "val"))) == ([a, b, d], 2)
    assert [(stage.name, stage.documents, stage.lost) for stage in manifest.stages] == [
        ("dedup", 6, 1),
        ("near-dedup", 5, 2),
    ]
