"""The native checkpoint format, and adaptation of weights to other input and output sizes."""
