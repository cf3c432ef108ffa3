"""Learning from rows of the archive: a file's, another policy's, or the policy's own after a retraining.

1. `gathering.py` puts a job's rows in the archive, a part at a time.
2. `batches.py` takes them a batch at a time, and moves the job's cursor in the write that names the version.
3. `repeats.py` gives a small file's answers more steps, and operators' corrections too.
4. `imitating.py` learns a control policy's demonstrations, which make one batch.

`catch_up.py` takes one such step between the loop's batches of live traffic. `reviewing.py` learns what an
operator has said of single rows.
"""
