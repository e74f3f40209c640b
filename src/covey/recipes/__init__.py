"""One package for each method, with `RECIPE` and its YAML presets. The core imports none of them."""
