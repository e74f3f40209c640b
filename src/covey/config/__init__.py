"""Typed settings. Nothing here imports PyTorch, so a mistake is refused at once."""
