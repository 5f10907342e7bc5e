"""What the EMA needs for modules that do more than hold their weights and read them."""
