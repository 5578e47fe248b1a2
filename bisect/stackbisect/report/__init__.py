"""From a journal to HTML and JSON."""
