"""The probe suite: the checks that run on ranks, and the code that launches and judges them.

    main, run, supervisor   the command line; plans the checks, and drives each launch
    catalogue               every check by name
    checks/                 checks that span frameworks: speed, launchers and the user's own
    launch/                 starts ranks, follows them, and finds the one that failed
    hangs/                  the collective at which the ranks of a hung job part
    adapters/               a folder for each framework, with its checks; table.py lists them
    ranks/, judges/         measurements and verdicts that several adapters share
    recorder/, divergence/  --train: records a script's first steps, and compares two recordings
    plan, facts, outcome    the types that all of these exchange

The suite is exported as one file, and runs on the stack's own Python, from 3.7. Imports within it
are relative, since the exported package has another name.
"""
