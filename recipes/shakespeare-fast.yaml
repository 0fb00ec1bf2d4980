# The soonest that we reach the loss of nanogpt-cpu.yaml, on the same data.
extends: gpt-fast.yaml
variables: {data_local: data/shakespeare}
run_name: shakespeare-fast
model: {d_model: 96, n_heads: 3, n_layers: 2, expansion_ratio: 1.333, sliding_window: 4}
optimizer: {lr: 0.02, adamw_lr: 0.01, momentum: 0.8, weight_decay: 0.01}
algorithms: {gradient_clipping: null}
max_duration: 140ba
global_train_batch_size: 24
device_eval_batch_size: 64
eval_interval: null
save_interval: null
