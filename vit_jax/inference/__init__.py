"""Entry points that run a trained model: predict, evaluate, embed and inspect."""
