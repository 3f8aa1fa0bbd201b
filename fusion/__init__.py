"""Cache to depth: the model, its training, and scoring."""
