"""Follows a function of gathered rows without gathering them, and runs it in a kernel or in tiles.

A session (eager.py, traced.py) sees each torch function, rules.py turns the row-wise ones into the
steps of a record, and lowering.py computes what is asked of a step.
"""
