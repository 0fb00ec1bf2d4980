"""Time our converter's whole process beside LLM Foundry's, on one JSONL corpus with GPT-2's tokenizer.

    python -m benchmarks.convert_speed corpus.jsonl      # benchmarks/source_corpus.py makes one

Ours runs before and after Foundry's, and the slower of the two counts. Neither compresses. It then checks that both
wrote the same ids, that Foundry's loader reads our shards, and that we train on Foundry's.

The other peers only read and tokenize, with Hugging Face's tokenizer on one core: by its usual call (`transformers`),
or by its fastest (`tokenizers`).
"""

import argparse
import itertools
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.harness import ROOT, Measured, foundry_environment, hardware, measure

TOKENIZER = "openai-community/gpt2"
FOUNDRY_READS_BOTH = f"""
import itertools, torch, transformers
from llmfoundry.data.text_data import build_text_dataloader

def batches(local, split):
    dataset = dict(local=local, split=split, max_seq_len=1024, shuffle=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained("{TOKENIZER}", pad_token="<|endoftext|>")
    spec = build_text_dataloader(tokenizer, 64, dataset, True, 0, False, None, False)
    return (batch["input_ids"] for batch in spec.dataloader)

same = [torch.equal(*pair) for pair in itertools.islice(zip(batches("ours", "train"), batches("foundry", None)), 50)]
assert same and all(same)
"""
ONLY_TOKENIZES = """
import itertools, json, sys, transformers

tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[2])
texts = (json.loads(line)["text"] for line in open(sys.argv[1], "rb"))
while batch := list(itertools.islice(texts, 256)):
    {call}(batch)
"""


def ours(corpus: Path, out: Path) -> Measured:
    flags = ["--tokenizer", TOKENIZER, "--seq-len", 1024, "--val-fraction", 0]
    return measure([sys.executable, ROOT / "data_tools/convert.py", corpus, "--out", out, *flags])


def foundry(corpus: Path, out: Path) -> Measured:
    flags = ["--tokenizer", TOKENIZER, "--concat-tokens", 1024, "--eos-text", "<|endoftext|>", "--compression", ""]
    command = [foundry_environment() / "llmfoundry", "data_prep", "convert_dataset_json", "--path", corpus]
    return measure([*command, "--out-root", out, *flags], HF_DATASETS_CACHE=f"{out}-cache")


def only_tokenizing(call: str, corpus: Path, out: Path) -> Measured:
    command = [sys.executable, "-c", ONLY_TOKENIZES.format(call=call), corpus, TOKENIZER]
    return measure(command, TOKENIZERS_PARALLELISM="false", USE_TORCH="0")


PEERS = {
    "foundry": foundry,
    "transformers": partial(only_tokenizing, "tokenizer"),
    "tokenizers": partial(only_tokenizing, "tokenizer.backend_tokenizer.encode_batch_fast"),
}


def rows_that_differ(folder: Path) -> tuple[int, int]:
    from streaming import LocalDataset

    mine, theirs = LocalDataset(str(folder / "ours"), "train"), LocalDataset(str(folder / "foundry"))
    return sum((mine[n]["tokens"] != theirs[n]["tokens"]).any() for n in range(len(theirs))), len(theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=lambda name: Path(name).resolve())
    parser.add_argument("--peer", choices=PEERS, default="foundry")
    args = parser.parse_args()
    corpus, run_peer = args.corpus, PEERS[args.peer]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with corpus.open("rb") as whole, (folder / "tenth.jsonl").open("wb") as tenth:
            tenth.writelines(itertools.islice(whole, 0, None, 10))
        results = {
            "ours, a tenth": ours(folder / "tenth.jsonl", folder / "tenth"),
            "ours": ours(corpus, folder / "ours"),
            args.peer: run_peer(corpus, folder / "foundry"),
            "ours again": ours(corpus, folder / "again"),
        }
        print(f"{corpus.stat().st_size / 1e6:.0f} MB on {hardware()}")
        for name, result in results.items():
            print(f"{name:<16}{result.seconds:8.1f} s{result.peak_bytes / 1e6:8.0f} MB")
        slower = max(results["ours"].seconds, results["ours again"].seconds)
        print(f"{results[args.peer].seconds / slower:.1f} times as fast", flush=True)
        if args.peer != "foundry":
            return
        print("rows that differ: {} of {}".format(*rows_that_differ(folder)))
        measure([foundry_environment() / "python", "-c", FOUNDRY_READS_BOTH], folder)
        print("Foundry's loader gives the same batches from our shards as from its own.")
        tiny = ["max_duration=2ba", "global_train_batch_size=1", "model.d_model=32", "save_folder=null"]
        recipe = [ROOT / "recipes/gpt.yaml", "variables.data_local=foundry", f"tokenizer={TOKENIZER}", *tiny]
        measure([sys.executable, ROOT / "composer_lm/train.py", *recipe], folder)
        print("We train on Foundry's shards.")


if __name__ == "__main__":
    main()
