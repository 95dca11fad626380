# What `make demo` trains: about a minute on two cores.
extends: ../main/mosaic-bert-small-fast.yaml
run_name: demo

data_local: demo/corpus
save_folder: demo/run

model:
  compile: false # It would take longer than the training.
  model_config:
    num_hidden_layers: 2
    hidden_size: 128
    num_attention_heads: 4
    intermediate_size: 256
    initializer_range: 0.08

max_duration: 600ba
global_train_batch_size: 16

eval_interval: 0.25dur
console_log_interval: 50ba
