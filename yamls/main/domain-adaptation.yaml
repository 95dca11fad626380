# Goes on from a published model, on your text: pass model.pretrained_model_name=HUB_ID_OR_FOLDER.
# Architecture and tokenizer are that model's, so convert with the same name as --tokenizer.
run_name: domain-adaptation

data_local: ./my-corpus
mlm_probability: 0.15

model:
  name: hf_bert
  use_pretrained: true
  pretrained_model_name: bert-base-uncased

max_duration: 3ep
global_train_batch_size: 256

optimizer:
  lr: 5.0e-5
  weight_decay: 5.0e-7 # In torch.optim.AdamW's terms this is 0.01.
  decay_biases_and_norms: false

eval_interval: 0.1dur
save_interval: 15m
save_num_checkpoints_to_keep: 2
