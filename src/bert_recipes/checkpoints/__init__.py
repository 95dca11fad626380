"""Reading and writing checkpoints and run folders."""
