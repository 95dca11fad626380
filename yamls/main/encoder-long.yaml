# A last phase for long documents: pass load_path=RUN. The corpus needs this length, which `convert --add_length` adds.
extends: encoder-512.yaml
run_name: encoder-long

max_seq_len: 2048

model:
  model_config:
    layer_windows: [0, 128, 128] # Only every third layer sees the whole sequence.
    rope_theta: 160000
    local_rope_theta: 10000
    alibi_slopes: [0.5, 0.002] # At the first phase's 0.02, no head would look further than some hundred tokens.

max_duration: 5000ba
global_train_batch_size: 64
