"""`auto`: tries the routes to a good, small model within a time budget. `search.py` has their order and shares."""
