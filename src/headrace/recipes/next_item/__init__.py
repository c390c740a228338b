"""From raw events to a trained next-item model, and the protocols that measure it."""
