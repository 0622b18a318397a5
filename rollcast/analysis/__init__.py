"""From the ledger to results."""
