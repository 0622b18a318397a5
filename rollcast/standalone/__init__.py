"""The code that runs in a simulator's own interpreter, under --python. The rest of Rollcast shares much of it.

It needs only Python 3.8 and NumPy, and imports nothing from outside this folder.
"""
