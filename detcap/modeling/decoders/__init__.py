"""The networks that read an image and write words."""
