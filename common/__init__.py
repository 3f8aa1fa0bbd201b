"""The lowest layer: errors, atomic file I/O, logging, hashing, devices and plug-in trust."""
