"""The functions that users call: each converts its input, then runs one compiled program."""
