"""Does RL itself help? One controlled experiment for each recipe. docs/results.md is written from here."""
