"""The loop of a run, its checkpoint, and the files that a command writes."""
