"""Who is in the group: events in, actions out.

Nothing here touches a socket, a clock, a thread or a global random source. `Core` is the entry point,
and docs/protocol.md argues why it is safe.
"""
