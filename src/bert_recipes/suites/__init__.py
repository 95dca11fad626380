"""Many runs and one table: suites of tasks on several models, GLUE among them, and sweeps."""
