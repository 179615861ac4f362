"""The table, the page and the files that show a sweep's results."""
