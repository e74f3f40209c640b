"""What a run shows of itself: the progress display, logs and trackers."""
