# Learn from preferences. Each row of the data has a prompt with a `chosen` and a `rejected` answer:
#   python data_tools/convert.py preferences.jsonl --out data/corpus --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct --seq-len 512
# `variables.model` may also be one of your runs.
extends: finetune.yaml
run_name: dpo
task: {name: dpo, beta: 0.1}
optimizer: {lr: 5.0e-6}
scheduler: {t_warmup: 0.1dur}
max_duration: 1ep
eval_first: false  # the starting model is the reference, so it prefers neither answer
