"""Training on sampled neighbourhoods, and inference layer by layer."""
