"""Model comparisons, ablations and probes. See docs/studies.md."""
