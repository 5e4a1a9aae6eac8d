"""The asyncio interface: a thin face on the engine that `join` uses."""
