"""The model's mathematics in faster forms, each beside its plain one. They take arrays, and no config."""
