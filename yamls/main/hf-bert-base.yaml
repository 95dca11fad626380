# The baseline: transformers' BertForMaskedLM, on MosaicBERT's schedule.
# To go on from published weights: model.use_pretrained=true model.pretrained_model_name=bert-base-uncased
extends: mosaic-bert-base.yaml
run_name: hf-bert-base

mlm_probability: 0.15

model:
  name: hf_bert
  sparse_head: false # As transformers has it. `true` gives the same loss faster.
  model_config:
    attention_probs_dropout_prob: 0.1
