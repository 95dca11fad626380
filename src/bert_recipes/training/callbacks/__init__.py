"""What happens around each step. `order.py` puts the callbacks in order."""
