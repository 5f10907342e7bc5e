"""What the EMA needs for particular libraries and frameworks. No usual update comes here."""
