# Start here on a laptop: it reaches the loss of gpt.yaml in under half the time. Its data is made as for that recipe.
# It is tuned for minutes on a CPU. For a longer run, widen the model as you raise max_duration.
extends: gpt.yaml
run_name: gpt-fast
model: {d_model: 128, n_heads: 2, mlp: swiglu, expansion_ratio: 2, sliding_window: 16}
train_loader:
  dataset: {shuffle_algo: naive}  # so that a short run samples every shard
optimizer: {lr: 0.012, adamw_lr: 0.012, betas: [0.8, 0.99], weight_decay: 0.1}
scheduler: {name: warmup_stable_decay, t_warmup: 0.02dur, t_anneal: 0.6dur, alpha_f: 0.05}
eval_interval: 0.25dur
