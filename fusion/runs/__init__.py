"""The run directory (record, recipe, camera, frame hashes and bundled specialists), and the pretrained models."""
