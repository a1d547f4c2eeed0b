"""One module per framework, imported only in the process that times it.

A runner is a function of a workload that returns a generator. Each item is one epoch of
training: its mean loss, or its last loss when the workload has no data.
"""
