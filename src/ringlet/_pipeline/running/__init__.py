"""What the members do together, one attempt at a time."""
