"""EMA support for particular libraries and frameworks, kept off the usual update path."""
