"""Follows code that gathers rows without gathering them, and runs it in a kernel or in tiles.

calling.py opens a session (eager.py, traced.py), and mode.py shows it each torch function. Gathers,
the row-wise functions of rules.py and scatters become the steps and the sums of a record, and
lowering.py computes what is asked of a step.
"""
