# Trains a student on a teacher's inner layers: pass task.teacher=MODEL load_path=STUDENT.
# `bert-recipes adapt MODEL STUDENT --layers N` makes the student. Without load_path, it is what `model` describes.
run_name: layer-distillation

task:
  name: layer_distillation
  teacher: # A checkpoint, a run's folder, a model folder or a hub id.

data_local: ./my-corpus # Made with the teacher's tokenizer.
mlm_probability: 0.03 # The loss is on every token, so the text is left almost whole.

model:
  name: auto

max_duration: 3ep
global_train_batch_size: 64

optimizer:
  lr: 2.0e-4
  weight_decay: 2.0e-6
  decay_biases_and_norms: false
algorithms:
  gradient_clipping: {clipping_threshold: 1.0}

probes:
eval_interval: 0.1dur
eval_subset_num_batches: 50
save_interval: 15m
save_num_checkpoints_to_keep: 2
