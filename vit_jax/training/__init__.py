"""Training. `trainer.py` is the entry point."""
