"""The readers of CSV and JSON Lines.

Text stores neither types nor an index. So a first pass, the survey, reads each file to choose the
columns' types and to note where each block of rows starts. Tasks then read only their blocks.
"""
