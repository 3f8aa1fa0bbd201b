"""Camera geometry. Axes are x right, y down and z forward, and pixel centers are at integer coordinates."""
