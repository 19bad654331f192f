"""The verbs. Each passes its arguments through the door, then runs one compiled program."""
