"""`covey view`: runs as one HTML file that needs no network."""
