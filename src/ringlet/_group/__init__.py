"""The node and its group: operations run in order, and are committed, retried or repaired."""
