"""Runs a model without computing it. Both counts and `muon_groups` are built on this package.

Read `base.py` first. It is not public.
"""
