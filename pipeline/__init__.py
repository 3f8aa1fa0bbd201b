"""Dataset to cache: readers, the renderer, the store, extraction, and the fitting of specialists."""
