"""The probe suite. It runs on the stack's own Python (3.7+), exported as one file.

It imports the standard library, and in `ranks/` and `survey.py` torch and Horovod. Imports within
it are relative, since the exported package has another name.
"""
