"""The update of averages. blend.py has its formula, and update.py applies that to a model."""
