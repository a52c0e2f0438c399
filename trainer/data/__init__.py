"""From a reader's records to one worker's batches, in an order that resumes exactly."""
