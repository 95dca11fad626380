# RoBERTa-base's architecture, from scratch with your tokenizer, on MosaicBERT's schedule.
extends: hf-bert-base.yaml
run_name: roberta-base

model:
  model_type: roberta
  sparse_head: true
  model_config:
    type_vocab_size: 1
    layer_norm_eps: 1.0e-5
