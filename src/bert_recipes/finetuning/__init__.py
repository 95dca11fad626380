"""Fine-tuning on labelled data, through the same Trainer as pre-training."""
