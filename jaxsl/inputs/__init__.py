"""Input validation: the user's input is checked and encoded here, once.

A concrete argument that breaks a rule raises. A traced one cannot, and clears `Dataset.valid`.
"""
