"""Faster R-CNN: Detectron2's own code, and the same with fixed shapes."""
