"""Models that give one score for each row."""
