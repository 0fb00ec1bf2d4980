# LoRA on a base whose frozen linear layers are kept in 4 bits. It needs the extra `qlora`, and data as in lora.yaml.
extends: lora.yaml
run_name: qlora
model: {load_in_4bit: true}
fsdp_config: {sharding_strategy: NO_SHARD}  # every rank holds the whole base
