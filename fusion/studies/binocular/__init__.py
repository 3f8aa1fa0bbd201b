"""Training and evaluation of the binocular network. See docs/binocular.md."""
