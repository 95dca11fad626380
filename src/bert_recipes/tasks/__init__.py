"""One file for each task, and the base classes that tasks share."""
