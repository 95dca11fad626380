# Trains a student on a teacher's predictions: pass task.teacher=MODEL load_path=STUDENT.
# `bert-recipes adapt MODEL STUDENT --layers N` makes the student. Without load_path, it is what `model` describes.
run_name: distillation

task:
  name: distillation
  teacher: # A checkpoint, a run's folder, a model folder or a hub id.
  teacher_weight: 0.5 # The rest of the loss is masked-LM's.

data_local: ./my-corpus # Made with the teacher's tokenizer.
mlm_probability: 0.3

model:
  name: auto # The kind of model that load_path holds.

max_duration: 20000ba
global_train_batch_size: 256

optimizer:
  lr: 2.0e-4
  weight_decay: 2.0e-6
  decay_biases_and_norms: false
algorithms:
  gradient_clipping: {clipping_threshold: 1.0}

eval_interval: 0.1dur
eval_subset_num_batches: 50
save_interval: 15m
save_num_checkpoints_to_keep: 2
