"""`covey check`: tries a set-up on its own model, data and rewards, without training."""
