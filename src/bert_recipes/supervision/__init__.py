"""How a run's processes start, and how they end early: by a signal or a failure. None of it imports torch to load."""
