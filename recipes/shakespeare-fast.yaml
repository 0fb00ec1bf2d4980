# Reaches the loss of nanogpt-cpu.yaml sooner than shakespeare-char.yaml does, on the same data.
extends: shakespeare-char.yaml
run_name: shakespeare-fast
model: {d_model: 96, n_heads: 3, mlp: swiglu, expansion_ratio: 1.333, sliding_window: 4, init_std: 0.05}
optimizer: {lr: 0.025, adamw_lr: 0.015, momentum: 0.8, betas: [0.6, 0.95]}
algorithms: {gradient_clipping: null}
max_duration: 155ba
