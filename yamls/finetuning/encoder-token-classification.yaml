# `token-classification`, for a model from the encoder recipes.
extends: encoder-classification.yaml
task: token_classification
run_name: encoder-token-classification

global_train_batch_size: 16
