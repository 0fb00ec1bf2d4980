"""TRL's DPOTrainer, for dpo_speed.py. It runs in TRL's environment.

python benchmarks/trl_peer.py MODEL PAIRS_JSON OUT SETTINGS_AS_JSON
"""

import json
import sys
from pathlib import Path

from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer


def main() -> None:
    name, pairs, out, settings = sys.argv[1:]
    common = {"use_cpu": True, "bf16": False, "save_strategy": "no", "report_to": "none", "logging_steps": 1}
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    model.get_input_embeddings().padding_idx = None  # or that token's row gets no gradient, though it ends each turn
    tokenizer.pad_token = tokenizer.eos_token
    trainer = DPOTrainer(
        model,
        args=DPOConfig(out, **common, **json.loads(settings)),
        train_dataset=Dataset.from_list(json.loads(Path(pairs).read_text())),
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.model.save_pretrained(out)
    Path(out, "losses.json").write_text(json.dumps([row["loss"] for row in trainer.state.log_history[:-1]]))


if __name__ == "__main__":
    main()
