"""Neural Baby Talk."""
