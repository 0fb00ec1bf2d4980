# Learn from rewards. The data is prompts, each with its reference answer as the response:
#   python data_tools/convert.py problems.jsonl --out data/corpus --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct --seq-len 256 \
#       --no-packing
# `variables.model` may also be one of your runs. It must get some answers right already, or no sample teaches it anything.
extends: finetune.yaml
run_name: grpo
task: {name: grpo, rewards: [exact_match], num_generations: 8, max_new_tokens: 64}
optimizer: {lr: 5.0e-6}
max_duration: 1ep
