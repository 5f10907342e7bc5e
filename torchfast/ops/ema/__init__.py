"""The EMA update. blend.py has the formula, and update.py applies it to a list of tensors."""
