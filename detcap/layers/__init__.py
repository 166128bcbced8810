"""Fixed-shape operations that read nothing back to the host."""
