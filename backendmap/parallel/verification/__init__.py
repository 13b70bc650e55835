"""``verify``: compare a parallelized model with the unsharded one, in one process."""

# Pickles of the first release name these two here.
from backendmap.parallel.verification.api import Report as Report
from backendmap.parallel.verification.api import verify as verify
