# What `bert-recipes glue` takes for a task unless its recipe says otherwise: the published MosaicBERT settings.
# `metrics` make its score, `after` is the task whose model it starts from, and `evaluations` are its development sets.
# The other keys are those of a fine-tuning recipe.
mnli:
  seeds: [19]
  metrics: [accuracy, accuracy_2] # Matched and mismatched.
  evaluations: [matched, mismatched]
  optimizer: {lr: 5.0e-5, weight_decay: 5.0e-6}
  global_train_batch_size: 48
  max_duration: 3ep
rte:
  seeds: [19, 8364, 717, 10536, 90166]
  metrics: [accuracy]
  after: mnli
  optimizer: {lr: 1.0e-5, weight_decay: 1.0e-5}
  global_train_batch_size: 16
  max_duration: 3ep
qqp:
  seeds: [19]
  metrics: [accuracy, f1]
  optimizer: {lr: 3.0e-5, weight_decay: 3.0e-6}
  global_train_batch_size: 16
  max_duration: 5ep
qnli:
  seeds: [19]
  metrics: [accuracy]
  optimizer: {lr: 1.0e-5, weight_decay: 1.0e-6}
  global_train_batch_size: 16
  max_duration: 10ep
sst2:
  seeds: [19, 8364, 717]
  metrics: [accuracy]
  optimizer: {lr: 3.0e-5, weight_decay: 3.0e-6}
  global_train_batch_size: 16
  max_duration: 3ep
stsb:
  seeds: [19, 8364, 717, 10536, 90166]
  metrics: [spearman]
  after: mnli
  problem_type: regression
  optimizer: {lr: 3.0e-5, weight_decay: 3.0e-6}
  global_train_batch_size: 32
  max_duration: 10ep
mrpc:
  seeds: [19, 8364, 717, 10536, 90166]
  metrics: [accuracy, f1]
  after: mnli
  optimizer: {lr: 8.0e-5, weight_decay: 8.0e-6}
  global_train_batch_size: 32
  max_duration: 10ep
cola:
  seeds: [19, 8364, 717, 10536]
  metrics: [matthews]
  optimizer: {lr: 5.0e-5, weight_decay: 5.0e-6}
  global_train_batch_size: 32
  max_duration: 10ep
