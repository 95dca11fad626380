"""Many runs and one table. GLUE is such a suite of ordinary fine-tuning runs."""
