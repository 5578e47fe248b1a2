"""From what the ranks report to a verdict and a sentence. Pure, and without torch."""
