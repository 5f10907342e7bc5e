"""The update of averages. blend.py has its formula, and plan.py applies that to a model."""
