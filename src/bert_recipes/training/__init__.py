"""The one place where a Composer Trainer is built."""
