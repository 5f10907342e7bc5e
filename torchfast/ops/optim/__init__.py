"""The optimizer step. rules/ has the formulas, and step.py applies them to the parameters."""
