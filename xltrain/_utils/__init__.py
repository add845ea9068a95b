"""Helpers that several packages share. They import nothing of xltrain but `errors`, `_compat` and each other."""
