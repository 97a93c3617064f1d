"""Training objectives: one file for each way to learn."""
