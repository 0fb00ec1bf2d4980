"""Holds one architecture against plain transformers with eager attention."""

import re
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from composer_lm.data.benchmarks.examples import Example
from composer_lm.data.benchmarks.prompts import Benchmark
from composer_lm.models.generation import sample
from composer_lm.models.generation.batched import Generator, Request
from composer_lm.models.generation.sampling import Sampling
from composer_lm.models.hf.config import HFCausalConfig
from composer_lm.models.loading.exports import write_checked
from composer_lm.models.loading.trained import Trained
from composer_lm.models.network import IGNORE
from composer_lm.models.pretrained import Origin
from composer_lm.recipe.benchmarks import IclTask
from composer_lm.workflows.evaluate import score_benchmarks
from data_tools.common.errors import InputError
from data_tools.tokenizing.vocabularies import byte_tokenizer
from tests.benchmark_files import log_likelihood
from tests.conformance.tiny_models import write_tiny

IDS = torch.randint(2, 256, (2, 32), generator=torch.Generator().manual_seed(0))
LENGTHS = [9, 1, 22]  # of the documents in a packed row. Two are longer than the window, and one starts inside a chunk


@dataclass
class Verdict:
    trains: bool
    isolates: bool = False
    balances: bool = False
    reason: str = ""  # why it is refused, or could not be tested
    is_tested: bool = True


def compare(kind, folder):
    """Raises `AssertionError` if we take the model and compute something else than transformers."""
    try:
        write_tiny(kind, folder / "base")
        plain = _plain(folder / "base")
        _logits(plain, IDS)
    except Exception as error:
        missing = re.search(r"requires the (\S+) library", str(error))
        return Verdict(False, reason=f"it needs {missing[1]}" if missing else type(error).__name__, is_tested=False)
    try:
        network = our_network(folder / "base", isolates=False)
    except InputError as error:
        return Verdict(False, reason=str(error).replace(str(folder / "base"), "it"))
    balances = _assert_same_training(network, plain, [IDS.size(1)])
    _assert_same_greedy_text(network, plain)
    _assert_same_log_likelihoods(network, plain)
    _assert_same_export(network, plain, folder / "export")
    try:
        isolating = our_network(folder / "base", isolates=True)
    except InputError as error:
        assert "cannot keep packed documents apart" in str(error)
        return Verdict(True, balances=balances)
    _assert_same_training(isolating, plain, LENGTHS)
    return Verdict(True, True, balances)


def _plain(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()
    model.get_input_embeddings().padding_idx = None
    if model.config.model_type == "moshi":  # whose eager attention is causal only if it is given a mask
        model.register_forward_pre_hook(_with_a_mask, with_kwargs=True)
    for layer in (layer for layer in model.modules() if hasattr(layer, "recurrent_states")):  # RecurrentGemma's
        layer.register_forward_pre_hook(lambda layer, _: setattr(layer, "recurrent_states", None))
    return model


def _with_a_mask(model, args, given):
    return args, given | {"attention_mask": torch.ones_like(given["input_ids"])}


def _logits(model, ids):
    return model.eval()(input_ids=ids, use_cache=False).logits


def our_network(folder, isolates):
    options = {"vocab_size": 257, "max_seq_len": 32, "isolate_documents": isolates}
    description = HFCausalConfig(pretrained_model_name_or_path=str(folder), **options)
    return description.start(Origin(byte_tokenizer(), torch.float32, 0, corpus=list, once=lambda work: work()))


def _assert_same_training(network, plain, lengths):
    """The loss and every gradient. Returns whether there is a balancing loss."""
    documents, is_packed = IDS.split(lengths, dim=1), len(lengths) > 1
    targets = torch.cat([F.pad(ids[:, 1:], (0, 1), value=IGNORE) for ids in documents], dim=1)
    positions = torch.cat(list(map(torch.arange, lengths))).expand(2, -1) if is_packed else None
    count = (targets != IGNORE).sum()
    ours = network.train()(IDS, targets, positions).nll / count
    outputs = [plain.train()(input_ids=ids, use_cache=False) for ids in documents]
    logits = torch.cat([output.logits for output in outputs], dim=1)
    theirs = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
    assert_close(ours, theirs, rtol=1e-5, atol=1e-5)
    terms = network.auxiliary_losses()
    if not is_packed and isinstance(outputs[0].get("aux_loss"), torch.Tensor):
        ours, theirs = ours + sum(terms.values()), plain(input_ids=IDS, labels=IDS, use_cache=False).loss
        assert_close(ours, theirs, rtol=1e-5, atol=1e-5)
    found, expected = _gradients(ours, network.model), _gradients(theirs, plain)
    for name in expected.keys() | found.keys():
        assert_close(
            found[name], expected[name], rtol=1e-3, atol=1e-4 * max(1, float(expected[name].abs().max())), msg=name
        )
    return bool(terms)


def _gradients(loss, model):
    """By name, with zeros for none. Our head may have no weight of its own, so the two ends go by their roles."""
    ends = {"embedding": model.get_input_embeddings().weight, "head": model.get_output_embeddings().weight}
    named = ends | {name: p for name, p in model.named_parameters() if all(p is not end for end in ends.values())}
    trained = {name: p for name, p in named.items() if p.requires_grad}
    gradients = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
    return {name: torch.zeros_like(p) for name, p in named.items()} | dict(zip(trained, gradients, strict=True))


@torch.no_grad()
def _assert_same_greedy_text(network, plain):
    """With our cache, and past the window. Plain transformers reads the whole text for every token."""
    text = IDS[:1, :3]
    for _ in range(12):
        text = torch.cat([text, _logits(plain, text)[:, -1:].argmax(-1)], dim=1)
    assert list(sample(network, IDS[0, :3].tolist(), max_new_tokens=12, temperature=0)) == text[0, 3:].tolist()
    requests = [Request(text[0, :length].tolist(), max_new_tokens=15 - length) for length in (3, 9, 3, 5)]
    for request, completion in zip(requests, Generator(network).complete(requests, Sampling(0, 0)), strict=True):
        assert request.prompt + completion.tokens == text[0].tolist()


def _assert_same_log_likelihoods(network, plain):
    """Of choices that branch off beyond the window, and off each other."""
    choices = ["klmno", "klp", "q"]
    examples = [
        Example(tuple((query, choice) for choice in choices), place="line 1") for query in ("abcdefghij", "abz")
    ]
    benchmark, tokenizer = Benchmark("t", IclTask(dataset_uri="t"), 0, "multiple_choice", examples), byte_tokenizer()
    _, results = score_benchmarks(Trained(network.eval(), tokenizer), [benchmark])
    for options, result in zip(benchmark.prompts(), results, strict=True):
        expected = [log_likelihood(partial(_logits, plain), *map(tokenizer.encode, pair), 32)[0] for pair in options]
        assert_close(result["log_likelihoods"], expected, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def _assert_same_export(network, plain, folder):
    write_checked(network.eval(), byte_tokenizer(), folder)
    assert_close(_logits(_plain(folder), IDS), _logits(plain, IDS))
