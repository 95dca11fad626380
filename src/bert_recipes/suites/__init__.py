"""Many runs and one table: GLUE, the user's own tasks on several models, and sweeps."""
