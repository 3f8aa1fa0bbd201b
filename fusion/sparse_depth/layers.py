"""The building block of the learned parts of sparse depth fusion."""

from torch import nn


def build_mlp(input_width: int, hidden_width: int, output_width: int) -> nn.Sequential:
    """Return an MLP from `input_width` through `hidden_width` to `output_width` whose initial output is 0."""
    output_layer = nn.Linear(hidden_width, output_width)
    nn.init.zeros_(output_layer.weight)
    nn.init.zeros_(output_layer.bias)
    return nn.Sequential(nn.Linear(input_width, hidden_width), nn.ReLU(), output_layer)
