"""Pictures of grounded captions."""
