# Pretrain a small mixture of experts: 8 experts in each layer, of which a token uses 2. Its data is as in gpt.yaml.
# The architecture is transformers' Mixtral, so the export loads anywhere. Any other `model_type` works the same way.
extends: gpt.yaml
run_name: moe
model:
  name: hf_causal_lm
  pretrained: false
  model_type: mixtral
  config_overrides:
    hidden_size: 256
    num_hidden_layers: 4
    num_attention_heads: 4
    num_key_value_heads: 4
    intermediate_size: 256
    num_local_experts: 8
    num_experts_per_tok: 2
    tie_word_embeddings: true
    output_router_logits: true  # which turns the balancing loss on
    router_aux_loss_coef: 0.01
device_train_microbatch_size: 8  # the balancing loss is taken over a microbatch, so its size is a part of the result
