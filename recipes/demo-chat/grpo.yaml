# The third stage of `make demo-chat`: it practises on other words, and is told only whether each try is right.
extends: ../grpo.yaml
variables:
  model: runs/demo-chat/seed-${seed}/finetune
  data_local: data/demo-chat/grpo
  benchmark: data/demo-chat/spelling.jsonl
run_dir: runs/demo-chat/seed-${seed}/${run_name}
task: {max_new_tokens: 24}
optimizer: {lr: 2.0e-4}
global_train_batch_size: 32
icl_tasks:
  - {dataset_uri: "${variables.benchmark}", chat: true, do_normalization: false}
icl_interval: 1dur
