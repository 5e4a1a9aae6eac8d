"""Who is in the group: events in, actions out.

Nothing here touches a socket, a clock, a thread or a global random source. The node feeds a `Core`, and
everything else uses `driver.py`. docs/internals/protocol.md argues why it is safe.
"""
