"""Everything that runs inside a worker and touches tensors. Users reach it through `guard`."""
