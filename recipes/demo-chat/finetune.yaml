# The second stage of `make demo-chat`: it learns to answer, from a thousand examples.
extends: ../finetune.yaml
variables:
  model: runs/demo-chat/seed-${seed}/pretrain
  data_local: data/demo-chat/finetune
  benchmark: data/demo-chat/spelling.jsonl
run_dir: runs/demo-chat/seed-${seed}/${run_name}
optimizer: {lr: 2.0e-3}
max_duration: 6ep
icl_tasks: ["${variables.benchmark}"]
icl_interval: 1dur
