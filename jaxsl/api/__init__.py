"""The verbs. Each checks its arguments, then runs one compiled program."""
