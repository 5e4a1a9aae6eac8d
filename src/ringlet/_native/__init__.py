"""All of the C: arithmetic, the executor of collectives and the link for messages, as one extension."""
