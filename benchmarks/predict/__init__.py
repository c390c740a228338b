"""The latency of `Recommender.predict`, in turns with another version of Headrace."""
