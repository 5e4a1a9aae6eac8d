"""Starting programs that bring their own engines: what `ringlet run` and torchrun's rendezvous share.

A *launcher* is the one process on a machine that starts *commands*. In each *launch* the launchers form a
group, agree on addresses, and start their commands once.
"""
