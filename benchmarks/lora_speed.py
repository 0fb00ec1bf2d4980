"""Speed and peak memory of recipes/lora.yaml on a Llama-style model, beside Hugging Face's Trainer with peft.

    python -m benchmarks.lora_speed corpus.txt

Both train the same adapter in fp32, on rows of that corpus, with AdamW and clipping. They take turns at each step.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import ROOT, hardware, measure
from benchmarks.training import STOPWATCH, WITH_STOPWATCH, WITHOUT_EVAL_OR_SAVING, as_array, our_command, take_turns

CONTEXT, ROWS, WARM_UP = 256, 4, 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=WARM_UP + 8)
    args = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        shards = Path(scratch, "shards")
        flags = ["--tokenizer", args.model, "--seq-len", CONTEXT, "--val-fraction", 0]
        measure([sys.executable, ROOT / "data_tools/convert.py", args.corpus, "--out", shards, *flags])
        overrides = [f"variables.model={args.model}", f"max_duration={args.steps}ba", "eval_first=false"]
        overrides += [f"global_train_batch_size={ROWS}", f"device_train_microbatch_size={ROWS}"]
        overrides += [WITH_STOPWATCH, *WITHOUT_EVAL_OR_SAVING]
        peer = [sys.executable, STOPWATCH, ROOT / "benchmarks/hf_trainer.py", as_array(shards, "train")]
        peer += ["--pretrained", args.model, "--context", CONTEXT, "--steps", args.steps]
        commands = {
            "ours": our_command("lora.yaml", shards, Path(scratch, "run"), *overrides),
            "hugging-face": [*peer, "--batch", ROWS, "--microbatch", ROWS],
        }
        timed = take_turns(commands, Path(scratch), WARM_UP)
    for name, steps in timed.items():
        print(f"{name:<16}{ROWS * CONTEXT / steps.mean:8.0f} tokens/s{steps.peak_bytes / 1e6:8.0f} MB")
    print(f"{timed['hugging-face'].mean / timed['ours'].mean:.2f} times as fast")


if __name__ == "__main__":
    main()
