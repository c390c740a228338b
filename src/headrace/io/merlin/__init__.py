"""Readers of the files in which Merlin keeps schemas and vocabularies."""
