"""What happens around each step. `trainer.py` puts the callbacks in order."""
