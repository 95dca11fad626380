"""The optimizer, schedule, callbacks, algorithms and loggers that a recipe names."""
