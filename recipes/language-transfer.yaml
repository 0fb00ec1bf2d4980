# Take a pretrained model to a new language, with a new tokenizer. First make its data (docs/tutorials/new-language.md):
#   python data_tools/convert.py CORPUS --out data/corpus --tokenizer bpe:8192 --seq-len 128
extends: continued-pretraining.yaml
run_name: language-transfer
model: {embedding_init: focus}
optimizer: {lr: 3.0e-4}
algorithms:
  embeddings_first: {duration: 0.2dur}
