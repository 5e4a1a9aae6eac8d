"""Copies of the trained state, and going on from them under a new plan."""
