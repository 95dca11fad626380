"""The GLUE benchmark, as a set of ordinary fine-tuning runs."""
