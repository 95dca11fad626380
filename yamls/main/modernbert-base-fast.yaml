# encoder-base with the shape, the windows and the bases of the published ModernBERT-base.
# To go on from ModernBERT's weights, pass load_path=FOLDER and a lower optimizer.lr. The rates are not tuned.
extends: encoder-base.yaml
run_name: modernbert-base-fast

model:
  model_config:
    num_hidden_layers: 22
    intermediate_size: 1152
    layer_windows: [0, 64, 64]
    rope_theta: 160000
    local_rope_theta: 10000
