"""Data set readers, registration and loading."""
