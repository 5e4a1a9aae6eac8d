"""A model's files and tensors, wherever they are: in a folder, on a peer or on the hub."""
