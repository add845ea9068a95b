"""Finds out who divides the data among workers and processes, and warns where that stays unclear."""
