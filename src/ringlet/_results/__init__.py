"""Using what a fine-tune made: talking to it, evaluating it, and exporting it for other tools."""
