"""Runs stock Transformers models on packs: shared-prompt attention, and log-probabilities without full logits."""
