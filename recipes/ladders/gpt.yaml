# composer-lm ladder recipes/ladders/gpt.yaml
# Four widths of gpt.yaml, each at several budgets. It needs its data, with 7 million tokens or more.
recipe: ../gpt.yaml
settings:
  model: {n_layers: 2, base_width: 32}
  optimizer.lr: 0.03
  global_train_batch_size: 8
  eval_interval: null
  save_interval: 2min
warmup: 20ba
budgets: [0.75Mtok, 1.5Mtok, 3Mtok]
sizes:
  d16: {model: {d_model: 16, n_heads: 1}, budgets: [0.75Mtok, 1.5Mtok, 3Mtok, 6Mtok]}
  d32: {model: {d_model: 32, n_heads: 2}}
  d48: {model: {d_model: 48, n_heads: 3}}
  d64: {model: {d_model: 64, n_heads: 4}, budgets: [0.75Mtok, 1.5Mtok]}
