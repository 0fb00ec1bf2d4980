"""Hugging Face's Trainer: a new GPT-2 for train_speed.py, or with --pretrained a LoRA adapter for lora_speed.py."""

import argparse
import tempfile

import numpy as np
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel, PreTrainedModel, Trainer, TrainingArguments


def new_gpt2(args: argparse.Namespace) -> PreTrainedModel:
    config = GPT2Config(
        vocab_size=args.vocab_size,
        n_positions=args.context,
        n_embd=args.width,
        n_head=args.heads,
        n_layer=args.layers,
        activation_function="gelu_pytorch_tanh",  # the default's function, in one kernel
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
        use_cache=False,
    )
    return GPT2LMHeadModel(config)


def with_adapter(name: str) -> PreTrainedModel:
    """The adapter of recipes/lora.yaml."""
    from peft import LoraConfig, get_peft_model

    adapter = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    return get_peft_model(AutoModelForCausalLM.from_pretrained(name, use_cache=False), adapter)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", help="one flat array of token ids")
    parser.add_argument("--pretrained")
    for name in ("vocab-size", "context", "width", "heads", "layers", "batch", "microbatch", "steps"):
        parser.add_argument(f"--{name}", type=int)
    args = parser.parse_args()

    model = with_adapter(args.pretrained) if args.pretrained else new_gpt2(args)
    ids = np.load(args.train)[: args.steps * args.batch * args.context]
    rows = [{"input_ids": row, "labels": row} for row in ids.reshape(-1, args.context)]
    with tempfile.TemporaryDirectory() as scratch:
        settings = TrainingArguments(
            scratch,
            use_cpu=True,
            max_steps=args.steps,
            per_device_train_batch_size=args.microbatch,
            gradient_accumulation_steps=args.batch // args.microbatch,
            weight_decay=0.1,
            max_grad_norm=1.0,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        Trainer(model, settings, train_dataset=rows).train()


if __name__ == "__main__":
    main()
