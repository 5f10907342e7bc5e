"""Keeps pytest from setting an environment variable for each test, which soon crashes wine 8."""

from _pytest import runner

runner._update_current_test_var = lambda item, when: None
