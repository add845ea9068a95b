"""Finds out who divides the data among workers and processes, and refuses it where that stays unclear."""
