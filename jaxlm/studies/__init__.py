"""Many runs: sweeps, comparisons and the tokenizer study."""
