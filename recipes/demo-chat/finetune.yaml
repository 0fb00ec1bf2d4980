# The second stage of `make demo-chat`: it learns to answer, from 2,000 examples.
extends: ../finetune.yaml
variables:
  model: runs/demo-chat/seed-${seed}/pretrain
  data_local: data/demo-chat/finetune
  benchmark: data/demo-chat/spelling.jsonl
run_dir: runs/demo-chat/seed-${seed}/${run_name}
optimizer: {name: muon, lr: 0.01}
max_duration: 3ep
icl_tasks:
  - {dataset_uri: "${variables.benchmark}", chat: true, do_normalization: false}
icl_interval: 1dur
