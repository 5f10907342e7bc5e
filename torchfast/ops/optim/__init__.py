"""The step of an optimizer. rules/ has the formulas, and step.py applies them to a model."""
