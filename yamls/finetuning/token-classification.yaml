# A tag for each word, as in named entities or parts of speech.
#   composer main.py yamls/finetuning/token-classification.yaml load_path=CKPT train_file=train.conll eval_file=dev.conll
extends: classification.yaml
task: token_classification
run_name: token-classification

global_train_batch_size: 16
optimizer:
  weight_decay: 5.0e-6
