"""Files and batches: where they are stored, and how a router answers a batch's lines."""
