"""Sources of detections."""
