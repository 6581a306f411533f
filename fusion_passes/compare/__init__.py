"""``mx-fusion compare``: serves a model with the toggle and without, and measures both."""
