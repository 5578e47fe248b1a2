"""Command lines that start a program on several ranks."""
