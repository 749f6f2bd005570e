"""The verdicts on A1 to A5, and the tables that go with them."""
