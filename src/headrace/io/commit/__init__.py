"""Publishing an output folder, so that a reader sees all of it or none."""
