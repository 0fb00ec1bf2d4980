# The first stage of `make demo-chat`: a small GPT, from raw text.
extends: ../gpt.yaml
variables: {data_local: data/demo-chat/text, benchmark: data/demo-chat/spelling.jsonl}
run_name: pretrain
run_dir: runs/demo-chat/seed-${seed}/${run_name}
model: {d_model: 128, n_layers: 3}
max_duration: 400ba
icl_tasks:
  - {dataset_uri: "${variables.benchmark}", chat: true, do_normalization: false}
icl_interval: 1dur
