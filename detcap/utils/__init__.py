"""Plumbing: files that are written whole, text and JSON, stored weights, downloads."""
