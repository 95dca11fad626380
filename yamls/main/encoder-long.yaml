# A last phase for long documents: pass load_path=RUN. The corpus needs this length, which `convert --add_length` adds.
extends: encoder-512.yaml
run_name: encoder-long

max_seq_len: 2048

model:
  model_config:
    rope_theta: 160000 # For the layers that see the whole sequence. The others keep their windows and their base.

max_duration: 1250ba
global_train_batch_size: 256
