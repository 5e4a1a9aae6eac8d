"""A pipeline's stage in PyTorch: it loads units, runs them forward and backward, and updates them."""
