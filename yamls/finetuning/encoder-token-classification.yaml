# `token-classification` with the optimizer of `encoder-classification`.
extends: encoder-classification.yaml
task: token_classification
run_name: encoder-token-classification

global_train_batch_size: 16
