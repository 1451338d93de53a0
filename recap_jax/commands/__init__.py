"""A file for each command but `train`. Each is a function that `recap_jax` exports."""
