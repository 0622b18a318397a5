"""Digests of the user's code, values and files, by which a resumed run sees a change."""
