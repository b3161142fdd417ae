"""What keeps the models, checkpoints and pickles of earlier releases working."""
