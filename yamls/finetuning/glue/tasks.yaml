# The GLUE suite, with the published MosaicBERT settings. See docs/suites.md.
#   bert-recipes suite glue MODEL...
# `bert-recipes glue` runs it on one model, and a GLUE recipe's keys go over these.
name: glue
dataset: nyu-mll/glue
eval_split: [validation]
save_interval: 2000ba
optimizer: {name: decoupled_adamw}
class_weights:

tasks:
  mnli:
    data_subset: mnli
    seeds: [19]
    metrics: [accuracy, accuracy_2] # Matched and mismatched.
    eval_split: [validation_matched, validation_mismatched]
    optimizer: {lr: 5.0e-5, weight_decay: 5.0e-6}
    global_train_batch_size: 48
    max_duration: 3ep
  rte:
    data_subset: rte
    seeds: [19, 8364, 717, 10536, 90166]
    metrics: [accuracy]
    after: mnli
    optimizer: {lr: 1.0e-5, weight_decay: 1.0e-5}
    global_train_batch_size: 16
    max_duration: 3ep
  qqp:
    data_subset: qqp
    seeds: [19]
    metrics: [accuracy, f1]
    optimizer: {lr: 3.0e-5, weight_decay: 3.0e-6}
    global_train_batch_size: 16
    max_duration: 5ep
  qnli:
    data_subset: qnli
    seeds: [19]
    metrics: [accuracy]
    optimizer: {lr: 1.0e-5, weight_decay: 1.0e-6}
    global_train_batch_size: 16
    max_duration: 10ep
  sst2:
    data_subset: sst2
    seeds: [19, 8364, 717]
    metrics: [accuracy]
    optimizer: {lr: 3.0e-5, weight_decay: 3.0e-6}
    global_train_batch_size: 16
    max_duration: 3ep
  stsb:
    data_subset: stsb
    seeds: [19, 8364, 717, 10536, 90166]
    metrics: [spearman]
    after: mnli
    problem_type: regression
    optimizer: {lr: 3.0e-5, weight_decay: 3.0e-6}
    global_train_batch_size: 32
    max_duration: 10ep
  mrpc:
    data_subset: mrpc
    seeds: [19, 8364, 717, 10536, 90166]
    metrics: [accuracy, f1]
    after: mnli
    optimizer: {lr: 8.0e-5, weight_decay: 8.0e-6}
    global_train_batch_size: 32
    max_duration: 10ep
  cola:
    data_subset: cola
    seeds: [19, 8364, 717, 10536]
    metrics: [matthews]
    optimizer: {lr: 5.0e-5, weight_decay: 5.0e-6}
    global_train_batch_size: 32
    max_duration: 10ep
