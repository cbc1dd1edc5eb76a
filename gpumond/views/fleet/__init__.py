"""The fleet's report as JSON, as tables and as a spreadsheet."""
