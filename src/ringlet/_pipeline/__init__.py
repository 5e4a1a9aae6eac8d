"""Decides how a model is trained on the members of a group, so that the run outlives any of them.

A model is a chain of units. The members agree on who holds which (`planning`), make steps together
(`running`), and keep copies of what they have trained (`recovery`). A `Stage` computes and a `Host` does the
I/O, so no framework is imported here, and the simulator runs this code.
"""
