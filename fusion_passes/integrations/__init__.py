"""Other libraries' operators in the terms of the pass. Differences between their versions stay here."""
