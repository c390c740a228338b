"""Models that recommend items from a user's history."""
