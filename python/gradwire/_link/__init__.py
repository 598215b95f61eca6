"""Split training: links that carry cuts and their gradients, and modules served over them."""
