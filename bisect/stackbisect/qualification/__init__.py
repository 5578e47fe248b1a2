"""From the journal of a qualification to its verdict. Nothing here runs, or reads a clock."""
