# The keys of the original recipe's GLUE files.
parallel: true
base_run_name: original
default_seed: 19
precision: bf16
tokenizer_name: bert-base-uncased
model:
  name: mosaic_bert
  pretrained_model_name: ${tokenizer_name}
  tokenizer_name: ${tokenizer_name}
starting_checkpoint_load_path:
local_pretrain_checkpoint_folder: ./local-bert-checkpoints/
save_finetune_checkpoint_prefix: ./local-finetune-checkpoints
save_finetune_checkpoint_folder: ${save_finetune_checkpoint_prefix}/${base_run_name}
callbacks:
  lr_monitor: {}
  speed_monitor: {}
algorithms:
  fused_layernorm: {}
scheduler:
  name: linear_decay_with_warmup
  t_warmup: 0.06dur
  alpha_f: 0.0
tasks:
  mnli:
    trainer_kwargs:
      save_num_checkpoints_to_keep: 1
  rte:
    seeds: [19, 8364]
    trainer_kwargs:
      save_num_checkpoints_to_keep: 0
  cola:
    seeds: [19]
    trainer_kwargs:
      save_num_checkpoints_to_keep: 0
