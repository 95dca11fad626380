# An ALBERT for a laptop and some megabytes of text. The objective is masked-LM alone.
extends: mosaic-bert-small.yaml
run_name: albert-small

model:
  name: hf_bert
  model_type: albert
  model_config:
    embedding_size: 128
    hidden_dropout_prob: 0.0
