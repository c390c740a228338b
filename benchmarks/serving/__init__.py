"""The speed and the resilience of `headrace serve`, with servers and load on loopback only."""
