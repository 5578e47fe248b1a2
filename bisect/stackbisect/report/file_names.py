"""What a run leaves for machines to read."""

RESULT, JUNIT, SUMMARY = "result.json", "junit.xml", "summary.md"
