# composer-lm ladder recipes/ladders/gpt.yaml
# Four small widths of gpt.yaml, each at several budgets. docs/tutorials/predicting.md makes the 10 million tokens that it needs.
recipe: ../gpt.yaml
settings:
  model: {n_layers: 2, base_width: 32}
  optimizer.lr: 0.03
  global_train_batch_size: 32
  train_loader.dataset.shuffle_algo: naive  # so that the shortest budget, too, samples every shard
  eval_interval: null
  save_interval: 2min
warmup: 20ba
budgets: [1.2Mtok, 2.4Mtok, 4.8Mtok]
sizes:
  d96: {model: {d_model: 96, n_heads: 12}}
  d64: {model: {d_model: 64, n_heads: 8}}
  d48: {model: {d_model: 48, n_heads: 6}}
  d32: {model: {d_model: 32, n_heads: 4}, budgets: [1.2Mtok, 2.4Mtok, 4.8Mtok, 9.6Mtok]}
