"""Tables stored as text, CSV and JSON Lines, whose types and rows are found by a survey."""
