"""What the update and the trainer are built from."""
