# Teach a base model to chat. `variables.model` may also be one of your runs, with its data's tokenizer folder below.
#   python data_tools/convert.py chats.jsonl --out data/corpus --tokenizer distilbert/distilgpt2 --seq-len 512 \
#       --chat-template chatml
extends: finetune.yaml
variables: {model: distilbert/distilgpt2}
run_name: base-to-chat
model: {embedding_init: extend}  # rows for the template's new tokens; all the others stay
