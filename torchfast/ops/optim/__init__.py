"""The step of an optimizer. rules/ has the formulas, and plan.py applies them to a model."""
