"""Fine-tuning a trained captioner on a few photos, which is what `detcap fit` does."""
