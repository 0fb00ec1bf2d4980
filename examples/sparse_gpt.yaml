# The plug-in in sparse_gpt.py. Its data is as in gpt.yaml.
extends: ../recipes/gpt.yaml
code_paths: [sparse_gpt.py]
run_name: sparse-gpt
model: {name: sparse_gpt, d_model: 256, n_heads: 4, n_layers: 4, mlp: swiglu, qk_norm: false, sparsity: 0.01}
export_folder: ${run_dir}/exported
