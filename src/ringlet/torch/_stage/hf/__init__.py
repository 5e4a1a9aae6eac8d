"""A causal language model of transformers, as a chain of units."""
