# Exactly ModernBERT-base, on the unpadded path. Its export is the stock class of transformers, with no remote code.
# To go on from ModernBERT's weights, pass load_path=FOLDER and a lower optimizer.lr. The rates are not tuned.
extends: encoder-base.yaml
run_name: modernbert-base-fast

model:
  model_config:
    num_hidden_layers: 22
    intermediate_size: 1152
    type_vocab_size: 0
    layer_windows: [0, 64, 64]
    rope_theta: 160000
    local_rope_theta: 10000
    alibi_slopes: []
    input_mixing: false
    neighbour_mixing: false
