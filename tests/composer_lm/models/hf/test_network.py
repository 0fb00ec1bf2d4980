from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from composer_lm.models.generation import sample
from composer_lm.models.hf.attention import plain_attention
from composer_lm.models.hf.config import HFCausalConfig
from composer_lm.models.loading.trained import load_model
from composer_lm.models.pretrained import Origin
from data_tools.common.errors import InputError
from data_tools.tokenizing.vocabularies import byte_tokenizer
from tests import bases, runs
from tests.composer_lm.models.ops.test_attention import positions_of
from tests.conformance.tiny_models import write_tiny

KINDS = ["gpt2", "llama", "mistral", "gemma2", "gptj"]
IDS = torch.randint(257, (2, 16), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("kind", [*KINDS, "bloom"])
def test_loss_gradients_and_greedy_text_are_plain_transformers(base, kind):
    network, plain = load_model(base(kind)).network, AutoModelForCausalLM.from_pretrained(base(kind))
    assert network.head.passes_through == (kind != "gemma2")  # which caps its logits
    ours, theirs = network(IDS[:, :-1], IDS[:, 1:]).nll / 30, plain(IDS, labels=IDS).loss
    assert_close(ours, theirs)
    gradients = [
        torch.autograd.grad(loss, m.get_input_embeddings().weight)[0][:256]
        for loss, m in ((ours, network.model), (theirs, plain))
    ]
    assert_close(*gradients)
    text = IDS[:1, :3]
    for _ in range(8):
        text = torch.cat([text, plain(text).logits[:, -1:].argmax(-1)], dim=1)
    assert list(sample(network, IDS[0, :3].tolist(), max_new_tokens=8, temperature=0)) == text[0, 3:].tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_packed_documents_have_the_logits_that_plain_transformers_gives_each(base, kind):
    plain, lengths = AutoModelForCausalLM.from_pretrained(base(kind)), [7, 1, 8]
    alone = torch.cat([plain(part).logits for part in IDS.split(lengths, dim=1)], dim=1)
    assert_close(load_model(base(kind)).network.logits(IDS, positions=positions_of([lengths] * 2)), alone)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_changing_a_document_leaves_its_neighbours_logits_unchanged(base, kind, compiled):
    logits, positions = load_model(base(kind)).network.logits, positions_of([[5, 4, 7]] * 2)
    logits = torch.compile(logits, backend="eager") if compiled else logits
    changed = torch.cat([IDS[:, :5], (IDS[:, 5:9] + 1) % 257, IDS[:, 9:]], dim=1)
    differs = (logits(IDS, positions=positions) != logits(changed, positions=positions)).any(-1)
    assert differs.tolist() == [[5 <= column < 9 for column in range(16)]] * 2


def test_the_documents_of_a_batch_are_found_once_for_all_layers(base, monkeypatch):
    network, searches, nonzero = load_model(base("gpt2")).network, [], torch.Tensor.nonzero
    monkeypatch.setattr(torch.Tensor, "nonzero", lambda tensor: searches.append(1) or nonzero(tensor))
    network.logits(IDS, positions=positions_of([[7, 1, 8]] * 2))
    assert len(searches) == 1


@pytest.mark.parametrize("kind", KINDS)
def test_capped_logits_are_noticed_without_any_weights(base, kind):
    with torch.device("meta"):
        network = HFCausalConfig(pretrained_model_name_or_path=base(kind), vocab_size=257, max_seq_len=32).build()
    assert network.holds_whole_logits == (kind == "gemma2")


def test_the_eos_is_learned_where_it_also_pads(base):
    network, ids = load_model(base("llama")).network, torch.tensor([[5, 256, 7, 256]])
    nll = network(ids[:, :-1], ids[:, 1:]).nll
    assert_close(nll, F.cross_entropy(network.logits(ids)[0, :-1], ids[0, 1:], reduction="sum"))
    assert all(gradient[256].any() for gradient in torch.autograd.grad(nll, network.embedding_parameters()))


@pytest.mark.parametrize(
    ("kind", "override", "message"),
    [
        ("bloom", "seed=1", "cannot keep packed documents apart"),
        ("bert", "seed=1", "see later ones"),
        ("gpt2", "model.config_overrides.n_layr=1", "Did you mean 'n_layer'"),
        ("gpt2", "model.config_overrides.n_layer=3", "has no weights that fit transformer.h.2"),
        ("gpt2", "model.config_overrides.n_positions=16", "takes 16 tokens"),
        ("gpt2", "model.revision=v2", "has no revisions"),
        ("gpt2", "model.train=adapter", "Add a peft_config"),
        ("gpt2", "model.peft_config.target_modules=[c_attn, q_proj]", "no module 'q_proj'"),
        ("gpt2", "model.focus={dim: 8}", "no effect without embedding_init"),
    ],
)
def test_what_would_train_wrongly_is_refused(base, shards, kind, override, message):
    with pytest.raises(InputError, match=message):
        bases.adapt(base(kind), shards, "run", override)


def test_a_model_that_cannot_isolate_trains_when_told_not_to(base, shards):
    bases.adapt(base("bloom"), shards, "run", "model.isolate_documents=false")
    first, *_, last = runs.series("run", "train/loss")
    assert last < first


def test_a_models_own_code_runs_only_on_request(shards, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = Path(bases.write_base(tmp_path / "custom", "llama", shards))
    (folder / "own.py").write_text(
        "import pathlib, transformers as t\n"
        "pathlib.Path('ran').touch()\n"
        "class Config(t.LlamaConfig): model_type = 'own'\n"
        "class Model(t.LlamaForCausalLM): config_class = Config\n"
    )
    classes = '"own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}'
    (folder / "config.json").write_text((folder / "config.json").read_text().replace('"llama"', classes))
    with pytest.raises(InputError, match="trust_remote_code=true"):
        bases.adapt(folder, shards, "run")
    assert not Path("ran").exists()
    bases.adapt(folder, shards, "run", "model.trust_remote_code=true", "max_duration=1ba")
    with pytest.raises(InputError, match="--trust-remote-code"):
        load_model("run")
    assert type(load_model("run", trust_remote_code=True).network.model).__name__ == "Model"


def test_transformers_own_attention_is_never_replaced_and_an_export_uses_it(base, shards):
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    bases.adapt(base("llama"), shards, "run", "max_duration=1ba")
    network = load_model("run").network
    assert network.isolates_documents and AttentionInterface()["sdpa"] is sdpa_attention_forward
    assert network.to_hf().config._attn_implementation == "sdpa"


def started(folder, **options):
    description = HFCausalConfig(pretrained_model_name_or_path=str(folder), vocab_size=257, max_seq_len=64, **options)
    return description.start(Origin(byte_tokenizer(), torch.float32, 0, list, lambda work: work()))


@pytest.mark.parametrize("kind", ["gemma2", "llama4_text"])
@pytest.mark.parametrize("name", ["eager", "sdpa", "flash_attention_2"])
def test_every_attn_implementation_keeps_caps_windows_and_chunks(tmp_path, kind, name):
    write_tiny(kind, tmp_path)
    network, plain = (
        started(tmp_path, attn_implementation=name),
        AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager"),
    )
    assert plain_attention(network.model) == "eager" or name != "eager"
    alone = torch.cat([plain(part, use_cache=False).logits for part in IDS.split([3, 13], dim=1)], dim=1)
    assert_close(network.logits(IDS, positions=positions_of([[3, 13]] * 2)), alone, atol=1e-4, rtol=0)


def test_an_attention_that_the_model_lacks_is_reported(tmp_path, caplog):
    write_tiny("bloom", tmp_path)
    caplog.set_level("INFO", "composer_lm")
    started(tmp_path, attn_implementation="sdpa", isolate_documents=False)
    assert "sdpa is replaced by eager" in caplog.text


@pytest.mark.parametrize(("kind", "key"), [("mistral", "sliding_window"), ("llama4_text", "attention_chunk_size")])
def test_the_probe_finds_a_window_or_a_chunk_that_isolation_ignores_however_wide(tmp_path, monkeypatch, kind, key):
    write_tiny(kind, tmp_path)
    config = started(tmp_path, config_overrides={key: 50}).model.config
    assert getattr(config, key) == 50
    monkeypatch.setattr("composer_lm.models.hf.attention._reach", lambda *_: (None, None))
    with pytest.raises(InputError, match="cannot keep packed documents apart"):
        started(tmp_path, config_overrides={key: 50})


def test_a_nested_text_configuration_trains_resumes_and_takes_overrides(tmp_path, shards):
    write_tiny("gemma3", tmp_path / "base")
    for steps in (1, 2):
        bases.adapt(
            tmp_path / "base", shards, "run", f"max_duration={steps}ba", "model.config_overrides.sliding_window=3"
        )
    before, after = AutoModelForCausalLM.from_pretrained(tmp_path / "base"), load_model("run").network.to_hf()
    assert after.config.text_config.sliding_window == 3
    changed = {
        name for name, weight in before.state_dict().items() if not torch.equal(weight, after.state_dict()[name])
    }
    assert changed and not any("vision" in name for name in changed)
