# Goes on from any encoder on your text, also one with no masked-LM head: pass load_path=MODEL.
extends: language-transfer.yaml
run_name: continued-pretraining

# A new head learns first, and alone. For a model that has its head, pass freeze=null.
freeze:
  patterns: ["*embeddings*", "*layer*.[0-9]*"]
  until: 0.2dur

max_duration: 3ep

optimizer:
  lr: 1.0e-4 # Higher rates lower the loss, and the scores after fine-tuning too.
  embedding_lr_scale: 1
  weight_decay: 1.0e-6
