# What `make demo` trains: a few minutes on two cores.
extends: ../main/encoder-tiny.yaml
run_name: demo

data_local: demo/corpus
save_folder: demo/run

model:
  compile: false # It would take longer than the training.
  model_config:
    num_hidden_layers: 2
    intermediate_size: 256

max_duration: 900ba
global_train_batch_size: 16

console_log_interval: 50ba
