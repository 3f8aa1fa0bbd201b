"""The commands. Each parses, calls the library and prints. Imports are late, so that `--help` loads no torch."""
