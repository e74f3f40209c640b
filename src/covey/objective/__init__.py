"""What is minimised: an advantage, a token loss with KL, and a normaliser, each chosen independently."""
