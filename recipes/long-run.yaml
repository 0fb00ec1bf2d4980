# A long pretraining run: the batch grows, the last tenth anneals on a better mix, and loss spikes are survived.
# Convert both corpora with the same --tokenizer and --seq-len. The batch sizes suit rows of 2,048 tokens.
extends: gpt-1b.yaml
variables:
  anneal_local: data/anneal  # your best data, such as textbooks, mathematics and code
  anneal_remote: null

run_name: long-run
task: {name: causal_lm, z_loss: 1.0e-5}

train_loader:
  dataset:
    remote: null
    streams:
      web: {local: "${variables.data_local}", remote: "${variables.data_remote}", proportion: 1}
      anneal: {local: "${variables.anneal_local}", remote: "${variables.anneal_remote}", proportion: 0}

max_duration: 100Btok
global_train_batch_size: 256
phases:
  - {start: 2Btok, global_train_batch_size: 512}  # in tokens, so that a longer run has the same past
  - {start: 10Btok, global_train_batch_size: 1024}
  - {start: 0.9dur, streams: {web: 0.5, anneal: 0.5}}
scheduler: {name: warmup_stable_decay, t_warmup: 1Btok, t_anneal: 0.1dur}

algorithms:
  skip_step: {window: 128, sigma: 6}
callbacks:
  rewind: {back: 100ba, skip: 200ba, max_rewinds: 3}
