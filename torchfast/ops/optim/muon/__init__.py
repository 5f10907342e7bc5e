"""Muon's step: two elementwise passes, and torch's matrix products between them."""
