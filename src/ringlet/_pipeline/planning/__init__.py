"""From measured costs to a plan. There is no I/O here."""
