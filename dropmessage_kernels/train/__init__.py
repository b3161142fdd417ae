"""Data sets, models, tasks and the training loop behind `dropmessage train`."""
