# The eight GLUE tasks, with the settings and seeds in tasks.yaml. See docs/suites.md.
#   bert-recipes glue yamls/finetuning/glue/mosaic-bert-base.yaml load_path=CKPT
base_run_name: mosaic-bert-base-glue

load_path: runs/mosaic-bert-base
data_local: # A GLUE folder. Unset: nyu-mll/glue on the hub.
save_folder: runs/${base_run_name}
parallel: true # A job for each GPU.

# Any key of a fine-tuning recipe can stand here, for all tasks, or under one task.
save_num_checkpoints_to_keep: 0 # A finished job leaves only its results, unless other tasks start from it.

tasks:
  mnli: {}
  rte: {}
  qqp: {}
  qnli: {}
  sst2: {}
  stsb: {}
  mrpc: {}
  cola: {}
