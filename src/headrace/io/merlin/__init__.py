"""The files in which Merlin keeps schemas and vocabularies."""
