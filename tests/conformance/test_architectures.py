import pytest
import torch

from tests.conformance.comparison import IDS, compare, our_network
from tests.conformance.table import PAGE, VERSION, row
from tests.conformance.tiny_models import ARCHITECTURES, write_tiny

ISOLATING = ["gpt2", "gpt_neox", "llama", "mistral", "qwen3", "phi3", "gemma2", "gemma3", "llama4", "deepseek_v3"]
BALANCING = ["mixtral", "granitemoe"]


@pytest.mark.parametrize("kind", [*ISOLATING, *BALANCING, "mamba"])
def test_a_common_family_equals_plain_transformers(kind, tmp_path):
    verdict = compare(kind, tmp_path)
    assert (verdict.trains, verdict.isolates, verdict.balances) == (True, kind != "mamba", kind in BALANCING)


@pytest.mark.conformance
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_every_architecture_equals_plain_transformers_or_is_refused_as_the_manual_says(kind, tmp_path):
    verdict, page = compare(kind, tmp_path), PAGE.read_text()
    if VERSION in " ".join(page.split()):
        assert row(kind, verdict) in page.splitlines()
    if not verdict.is_tested:
        pytest.skip(f"plain transformers fails on the tiny model: {verdict.reason}")


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_whole_pass_compiles_as_one_graph(kind, tmp_path):
    write_tiny(kind, tmp_path)
    network = our_network(tmp_path, isolates=False)
    compiled = torch.compile(lambda ids: network.logits(ids), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(IDS), network.logits(IDS))
