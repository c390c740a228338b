"""Models that give each row a score for each of its targets."""
