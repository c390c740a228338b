"""The quality and the speed of next-item training, on Amazon Beauty."""
